"""The `dashboard` table of the aggregator's config file."""

import ipaddress
import re
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from ctxcert.errors import ConfigError
from ctxcert.text.files import read_text
from ctxcert.text.toml import Section

DEFAULT_PORT = 7460  # below the fleet's ports, since a second aggregator on a host tends to take those above
_SHORTEST_TOKEN = 16


def _interface(text: str) -> str:
    return str(ipaddress.ip_address(text))


def _absolute(path: str) -> str:
    if not Path(path).is_absolute():
        raise ValueError("the path must be absolute")
    return path


class DashboardSettings(Section):
    enabled: bool = True
    listen: Annotated[str, AfterValidator(_interface)] = "127.0.0.1"
    port: Annotated[int, Field(ge=1, le=65535)] = DEFAULT_PORT
    token_file: Annotated[str, AfterValidator(_absolute)] | None = None

    @model_validator(mode="after")
    def _private_or_guarded(self) -> Self:
        if self.enabled and not self.token_file and not ipaddress.ip_address(self.listen).is_loopback:
            raise ValueError(f"other hosts can reach {self.listen}, so set token_file, or listen on 127.0.0.1")
        return self

    def token(self) -> str | None:
        if not self.token_file:
            return None
        token = read_text(Path(self.token_file)).strip()
        if len(token) < _SHORTEST_TOKEN or not re.fullmatch(r"[!-~]+", token):
            raise ConfigError(
                f"{self.token_file} must hold one token of at least {_SHORTEST_TOKEN} ASCII characters and no spaces; "
                "`openssl rand -hex 24` makes one"
            )
        return token
