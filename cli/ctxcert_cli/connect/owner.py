"""Who is running the command, and dropping root to become the owner of a state directory.

Root would leave files there that the service cannot read, and would run contenox with all of root's rights.
"""

import getpass
import os
import pwd
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

# As in systemd/ctxcert-agent.service, so that `join` and `doctor` see what the service sees.
_AGENT_CAPABILITIES = "+dac_read_search,+sys_ptrace"


class _Owner(NamedTuple):
    uid: int
    gid: int
    groups: list[int]


def user_name() -> str:
    """Return the name of the person at the keyboard, also under sudo."""
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):
        return str(os.getuid())


def become_owner(state_dir: Path) -> None:
    """Drop root for the user who owns a state directory. Import first: that user may be unable to read our code."""
    owner = _owner_to_become(state_dir)
    if owner is None:
        return
    _set_environment(state_dir)
    os.setgroups(owner.groups)
    os.setgid(owner.gid)
    os.setuid(owner.uid)


def restart_as_agent_user(state_dir: Path) -> None:
    """Start this command again as the owner of an agent's state directory, with the service's capabilities.

    Call it before anything that cannot be repeated. It returns where there is nobody to become, and where setpriv is
    missing, so call `become_owner` later too.
    """
    owner = _owner_to_become(state_dir)
    if owner is None:
        return
    setpriv = shutil.which("setpriv")
    if setpriv is None:
        return
    _set_environment(state_dir)
    flags = [
        f"--reuid={owner.uid}",
        f"--regid={owner.gid}",
        f"--groups={','.join(map(str, owner.groups))}",
        f"--inh-caps={_AGENT_CAPABILITIES}",
        f"--ambient-caps={_AGENT_CAPABILITIES}",
        "--no-new-privs",
    ]
    os.execv(setpriv, [setpriv, *flags, sys.executable, *sys.orig_argv[1:]])


def _owner_to_become(state_dir: Path) -> _Owner | None:
    """Return the directory's owner, if we are root and the owner is not."""
    if os.geteuid() != 0 or not state_dir.is_dir():
        return None
    status = state_dir.stat()
    if status.st_uid == 0:
        return None
    try:
        groups = os.getgrouplist(pwd.getpwuid(status.st_uid).pw_name, status.st_gid)
    except KeyError:  # the id has no account
        groups = [status.st_gid]
    return _Owner(status.st_uid, status.st_gid, groups)


def _set_environment(state_dir: Path) -> None:
    os.environ.update(HOME=str(state_dir.absolute()), SUDO_USER=user_name())
