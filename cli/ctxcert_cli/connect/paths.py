"""Where the services keep their config and state, and becoming the user whose state that is."""

import os
import pwd
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from ctxcert.errors import ConfigError
from ctxcert_cli.commands.options import default_state_dir

Command = TypeVar("Command", bound=Callable[..., Any])
# As in systemd/ctxcert-agent.service, so that `join` and `doctor` see what the service sees.
_AGENT_CAPABILITIES = "+dac_read_search,+sys_ptrace"


def _system_or_own(system: Path, own: Path) -> Path:
    return system if os.geteuid() == 0 or (os.path.lexists(system) and not os.path.lexists(own)) else own


def config_of(service: str) -> Path:
    own = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return _system_or_own(Path("/etc/ctxcert", f"{service}.toml"), own / "ctxcert" / f"{service}.toml")


def state_of(service: str) -> Path:
    return _system_or_own(Path(f"/var/lib/ctxcert-{service}"), default_state_dir() / service)


def login_dir() -> Path:
    return default_state_dir() / "login"


def config_option(service: str) -> Callable[[Command], Command]:
    return click.option(
        "--config",
        type=click.Path(dir_okay=False, readable=False, path_type=Path),
        default=lambda: config_of(service),
        help=f"The config file. [default: /etc/ctxcert/{service}.toml, or the same under ~/.config]",
    )


def state_option(service: str) -> Callable[[Command], Command]:
    return click.option(
        "--state-dir",
        type=click.Path(file_okay=False, readable=False, path_type=Path),
        default=lambda: state_of(service),
        help=f"Where its state is kept. [default: /var/lib/ctxcert-{service}, or ~/.local/state/ctxcert/{service}]",
    )


def user_name() -> str:
    import getpass

    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):
        return str(os.getuid())


def write_config(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o644)  # whatever root's umask, the service has to read it
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}; try as root, or pass --config") from None
    click.echo(f"Wrote {path}.", err=True)


def become_owner(state_dir: Path, *, of_agent: bool = False) -> None:
    """Root would leave files there that the service cannot read, and would run contenox with all its rights.

    For an agent on Linux this starts the command again, so it must come before anything that cannot be repeated.
    """
    if os.geteuid() != 0 or not state_dir.is_dir() or (owner := state_dir.stat()).st_uid == 0:
        return
    try:
        user = pwd.getpwuid(owner.st_uid)
        groups = os.getgrouplist(user.pw_name, owner.st_gid)
    except KeyError:
        groups = [owner.st_gid]
    os.environ.update(HOME=str(state_dir.absolute()), SUDO_USER=user_name())
    if of_agent and (setpriv := shutil.which("setpriv")):
        ids = [f"--reuid={owner.st_uid}", f"--regid={owner.st_gid}", f"--groups={','.join(map(str, groups))}"]
        capabilities = [f"--{kind}-caps={_AGENT_CAPABILITIES}" for kind in ("inh", "ambient")]
        os.execv(setpriv, [setpriv, *ids, *capabilities, "--no-new-privs", sys.executable, *sys.orig_argv[1:]])
    os.setgroups(groups)
    os.setgid(owner.st_gid)
    os.setuid(owner.st_uid)
