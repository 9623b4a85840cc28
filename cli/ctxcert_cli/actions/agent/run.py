"""`ctxcert agent run`. Whatever this imports stays in the idle agent's memory."""

import asyncio
from pathlib import Path

from ctxcert.system.service import configure_logs
from ctxcert_agent import daemon
from ctxcert_cli.connect.owner import become_owner
from ctxcert_cli.terminal.signals import until_signalled


def run(config: Path, state_dir: Path) -> None:
    become_owner(state_dir)
    configure_logs("info")
    asyncio.run(until_signalled(daemon.run(config, state_dir)))
