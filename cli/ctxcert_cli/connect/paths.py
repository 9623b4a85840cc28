"""Where config and state are kept by default."""

import os
from pathlib import Path


def default_state_dir() -> Path:
    """Return this user's own state directory, which is where `certify` keeps its store."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "ctxcert"


def login_dir() -> Path:
    return default_state_dir() / "login"


def service_config(service: str) -> Path:
    """Return the config file of `agent` or `aggregator`."""
    config_home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    name = f"{service}.toml"
    return _system_or_own(Path("/etc/ctxcert", name), config_home / "ctxcert" / name)


def service_state_dir(service: str) -> Path:
    """Return the state directory of `agent` or `aggregator`."""
    return _system_or_own(Path(f"/var/lib/ctxcert-{service}"), default_state_dir() / service)


def _system_or_own(system: Path, own: Path) -> Path:
    """Return the system's path for root, and for a user who has no path of their own where the system has one."""
    if os.geteuid() == 0:
        return system
    if os.path.lexists(system) and not os.path.lexists(own):
        return system
    return own
