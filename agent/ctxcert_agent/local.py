"""The agent inside `ctxcert certify`. It has no identity and serves no certificates."""

from pathlib import Path

import grpc

from ctxcert.system.service import run_together
from ctxcert_agent.config import CellSource, Settings
from ctxcert_agent.node import Agent
from ctxcert_agent.runs.drain import Drain
from ctxcert_agent.target import Target


async def run(node: str, target: Target, address: str, state_dir: Path) -> None:
    """Serve `ctxcert certify` until cancelled, or until its aggregator hangs up."""
    settings = Settings(state_dir=state_dir, sources=[CellSource(target)], labels={}, attended=True)
    agent = Agent(node, settings, Drain(state_dir), cache=None)
    await run_together(agent.link.connect(grpc.aio.insecure_channel(address)), agent.work())
