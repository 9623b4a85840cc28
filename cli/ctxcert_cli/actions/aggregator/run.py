"""`ctxcert aggregator run`."""

import asyncio
import gc
import os
from pathlib import Path

from ctxcert.errors import ConfigError
from ctxcert.system.service import configure_logs
from ctxcert.text.toml import load_toml
from ctxcert_aggregator import server
from ctxcert_aggregator.config.file import AggregatorConfig
from ctxcert_cli.connect.owner import become_owner
from ctxcert_cli.terminal.signals import until_signalled


def run(config: Path, state_dir: Path) -> None:
    if not os.path.lexists(config):
        raise ConfigError(f"{config} does not exist", "run `ctxcert aggregator init` first, or pass --config")
    settings = load_toml(config, AggregatorConfig)
    become_owner(state_dir)
    configure_logs("info")
    # Every call leaves reference cycles behind. Collect them less often, and never scan the libraries' objects.
    gc.freeze()
    gc.set_threshold(20_000)
    asyncio.run(until_signalled(server.run(settings, state_dir)))
