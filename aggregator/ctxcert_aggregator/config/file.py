"""The aggregator's config file."""

import ipaddress
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from ctxcert.rpc.network import join_address, normal_address, split_address
from ctxcert.text.toml import Section
from ctxcert.v1.policy_pb2 import LEVEL_FULL, LEVEL_QUICK, Level
from ctxcert_aggregator.config.dashboard import DashboardSettings
from ctxcert_aggregator.rules.windows import Window


class Rules(Section):
    """What is measured when, and what is kept."""

    level: Literal["quick", "full"] = "full"
    max_runs: Annotated[int, Field(ge=1)] = 10
    windows: list[Window] = Field(default_factory=list)
    keep_samples_days: Annotated[int, Field(ge=1, le=36500)] = 90

    @property
    def fleet_level(self) -> Level.ValueType:
        return LEVEL_FULL if self.level == "full" else LEVEL_QUICK


def dialled_address(address: str) -> str:
    if split_address(address)[0] in ("0.0.0.0", "::"):
        raise ValueError("this is the address that agents dial, so it must name this host")
    return normal_address(address)


def _interface(text: str) -> str:
    return str(ipaddress.ip_address(text))


def _database(url: str) -> str:
    if not url.startswith(("postgresql://", "postgres://")):
        raise ValueError("it must be a URL that starts postgresql://; leave it out for SQLite")
    return url


class AggregatorConfig(Rules):
    address: Annotated[str, AfterValidator(dialled_address)]
    join_port: Annotated[int, Field(ge=1, le=65535)] | None = None
    listen: Annotated[str, AfterValidator(_interface)] | None = None
    database: Annotated[str, AfterValidator(_database)] | None = Field(default=None, repr=False)
    replicas: list[Annotated[str, AfterValidator(dialled_address)]] = Field(default_factory=list)
    identity_days: Annotated[float, Field(gt=0, le=3650)] = 90
    dashboard: DashboardSettings = DashboardSettings()

    @model_validator(mode="after")
    def _two_ports(self) -> Self:
        if self.ports[0] == self.ports[1] or self.ports[1] > 65535:
            raise ValueError("join_port must be another port than the one in address")
        if set(self.replicas) - {self.address} and not self.database:
            raise ValueError("replicas need a `database` to share")
        return self

    @property
    def addresses(self) -> list[str]:
        """This replica's first."""
        return list(dict.fromkeys([self.address, *self.replicas]))

    @property
    def host(self) -> str:
        return split_address(self.address)[0]

    @property
    def ports(self) -> tuple[int, int]:
        """gRPC either demands an identity on a port or never asks for one, so joining has a port of its own."""
        port = split_address(self.address)[1]
        return port, self.join_port or port + 1

    def listen_address(self, port: int) -> str:
        is_loopback = self.host in ("localhost", "::1") or self.host.startswith("127.")
        return join_address(self.listen or (self.host.replace("localhost", "127.0.0.1") if is_loopback else "::"), port)
