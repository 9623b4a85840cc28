"""The aggregator's config file."""

from typing import Annotated, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, model_validator

from ctxcert.rpc.addresses import join_address, normal_address, split_address
from ctxcert.text.toml import Section
from ctxcert.v1.policy_pb2 import LEVEL_FULL, LEVEL_QUICK, Level
from ctxcert_aggregator.config.dashboard import DashboardSettings
from ctxcert_aggregator.config.ports import HIGHEST_PORT, IpAddress, Port
from ctxcert_aggregator.rules.windows import Window


class Rules(Section):
    """What is measured when, and what is kept."""

    level: Literal["quick", "full"] = "full"
    max_runs: Annotated[int, Field(ge=1)] = 10
    windows: list[Window] = Field(default_factory=list)
    keep_samples_days: Annotated[int, Field(ge=1, le=36500)] = 90
    # Without it, records are kept for good. A valid record may borrow the probes of one that is 150 days old.
    keep_records_days: Annotated[int, Field(ge=180, le=36500)] | None = None
    spot_checks_per_day: Annotated[int, Field(ge=0, le=1440)] = 144  # of each cell

    @property
    def fleet_level(self) -> Level.ValueType:
        return LEVEL_FULL if self.level == "full" else LEVEL_QUICK


class Ports(NamedTuple):
    """The two gRPC ports. gRPC either demands an identity on a port or never asks for one, so joining has its own."""

    fleet: int
    join: int


def dialled_address(address: str) -> str:
    """Return an address in its normal form, or raise ValueError if agents could not dial it."""
    host, _ = split_address(address)
    if host in ("0.0.0.0", "::"):
        raise ValueError("this is the address that agents dial, so it must name this host")
    return normal_address(address)


def _check_database_url(url: str) -> str:
    if not url.startswith(("postgresql://", "postgres://")):
        raise ValueError("it must be a URL that starts postgresql://; leave it out for SQLite")
    return url


_DialledAddress = Annotated[str, AfterValidator(dialled_address)]
_DatabaseUrl = Annotated[str, AfterValidator(_check_database_url)]


class AggregatorConfig(Rules):
    address: _DialledAddress
    join_port: Port | None = None
    listen: IpAddress | None = None
    database: _DatabaseUrl | None = Field(default=None, repr=False)
    replicas: list[_DialledAddress] = Field(default_factory=list)
    identity_days: Annotated[float, Field(gt=0, le=3650)] = 90
    dashboard: DashboardSettings = DashboardSettings()

    @model_validator(mode="after")
    def _check_ports_and_replicas(self) -> Self:
        if self.ports.join == self.ports.fleet or self.ports.join > HIGHEST_PORT:
            raise ValueError("join_port must be another port than the one in address")
        if len(self.addresses) > 1 and not self.database:
            raise ValueError("replicas need a `database` to share")
        return self

    @property
    def addresses(self) -> list[str]:
        """The addresses of all replicas, with this one's first."""
        return list(dict.fromkeys([self.address, *self.replicas]))

    @property
    def host(self) -> str:
        host, _ = split_address(self.address)
        return host

    @property
    def ports(self) -> Ports:
        _, port = split_address(self.address)
        return Ports(fleet=port, join=self.join_port or port + 1)

    def listen_address(self, port: int) -> str:
        """Return the address to bind. By default that is every interface, unless agents dial a loopback address."""
        if self.listen:
            interface = self.listen
        elif self.host == "localhost":
            interface = "127.0.0.1"
        elif self.host == "::1" or self.host.startswith("127."):
            interface = self.host
        else:
            interface = "::"
        return join_address(interface, port)
