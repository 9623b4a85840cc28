"""The `dashboard` table of the aggregator's config file."""

import ipaddress
import re
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, model_validator

from ctxcert.errors import ConfigError
from ctxcert.text.files import read_text
from ctxcert.text.toml import Section
from ctxcert_aggregator.config.ports import IpAddress, Port

DEFAULT_PORT = 7460  # below the fleet's ports, since a second aggregator on a host tends to take those above
_SHORTEST_TOKEN = 16


def _check_absolute(path: str) -> str:
    if not Path(path).is_absolute():
        raise ValueError("the path must be absolute")
    return path


class DashboardSettings(Section):
    enabled: bool = True
    listen: IpAddress = "127.0.0.1"
    port: Port = DEFAULT_PORT
    token_file: Annotated[str, AfterValidator(_check_absolute)] | None = None

    @model_validator(mode="after")
    def _check_private_or_guarded(self) -> Self:
        if self.enabled and not self.token_file and not ipaddress.ip_address(self.listen).is_loopback:
            raise ValueError(f"other hosts can reach {self.listen}, so set token_file, or listen on 127.0.0.1")
        return self

    def token(self) -> str | None:
        """Read the token from its file. Return None if the dashboard has none."""
        if not self.token_file:
            return None
        token = read_text(Path(self.token_file)).strip()
        if len(token) < _SHORTEST_TOKEN or not re.fullmatch(r"[!-~]+", token):
            raise ConfigError(
                f"{self.token_file} must hold one token of at least {_SHORTEST_TOKEN} ASCII characters and no spaces; "
                "`openssl rand -hex 24` makes one"
            )
        return token
