"""The agent's process in a fleet: its identity, its link to the aggregator and its local socket."""

from pathlib import Path

from ctxcert.system import state
from ctxcert.system.connections import allow_many_connections
from ctxcert.system.service import report_to_systemd, run_together
from ctxcert_agent.config import load_settings
from ctxcert_agent.node import Agent
from ctxcert_agent.runs.drain import Drain
from ctxcert_agent.uplink import answer_socket
from ctxcert_agent.uplink.answer_cache import AnswerCache
from ctxcert_agent.uplink.credentials import Credentials


async def run(config: Path, state_dir: Path) -> None:
    """Serve a fleet until cancelled."""
    allow_many_connections()
    with state.own(state_dir):
        drain = Drain(state_dir)
        await drain.restore()  # before anything that could keep us from starting
        settings = load_settings(config, state_dir)
        credentials = Credentials(state_dir, settings.aggregator)
        socket = settings.socket or answer_socket.usual_path(state_dir)
        cache = AnswerCache(credentials.node, state_dir, socket.with_name(state.KEYS_FILE))
        try:
            async with answer_socket.serving(cache, socket, configured=bool(settings.socket)):
                agent = Agent(credentials.node, settings, drain, cache)
                await run_together(agent.link.keep_connected(credentials), agent.work(), report_to_systemd())
        finally:
            await drain.restore()
