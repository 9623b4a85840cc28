"""The agent's process: watch the backends, stay linked to the aggregator, and carry out one run at a time."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from pathlib import Path

import grpc

from ctxcert.system import state
from ctxcert.system.service import report_to_systemd, run_together
from ctxcert.v1.agent_service_pb2 import Inventory
from ctxcert_agent.cells.poller import Watch
from ctxcert_agent.config import Settings, Source, load_settings
from ctxcert_agent.runs.drain import Drain
from ctxcert_agent.runs.runner import Runner
from ctxcert_agent.runs.spool import Spool
from ctxcert_agent.target import Target
from ctxcert_agent.uplink import answer_socket
from ctxcert_agent.uplink.answer_cache import Certificates
from ctxcert_agent.uplink.credentials import Credentials
from ctxcert_agent.uplink.link import Link

_LINGER_S = 5  # a job's next run comes at once, and need not drain the server again


async def run(config: Path, state_dir: Path) -> None:
    """Serve a fleet until cancelled."""
    with state.own(state_dir):
        drain = Drain(state_dir)
        await drain.restore()  # before anything that could keep us from starting
        settings = load_settings(config, state_dir)
        credentials = Credentials(state_dir, settings.aggregator)
        path = settings.socket or answer_socket.usual_path(state_dir)
        held = Certificates(credentials.node, state_dir, path.with_name(state.KEYS_FILE))
        try:
            async with answer_socket.serving(held, path, configured=bool(settings.socket)):
                serving = _serve(credentials.node, settings, drain, lambda link: link.keep_connected(credentials), held)
                await run_together(serving, report_to_systemd())
        finally:
            await drain.restore()


async def run_private(node: str, target: Target, address: str, state_dir: Path) -> None:
    """Serve `ctxcert certify` until cancelled, or until its aggregator hangs up."""
    settings = Settings(state_dir, [Source(target)], labels={}, attended=True)
    await _serve(node, settings, Drain(state_dir), lambda link: link.connect(grpc.aio.insecure_channel(address)))


async def _serve(
    node: str,
    settings: Settings,
    drain: Drain,
    connect: Callable[[Link], Coroutine[None, None, None]],
    certificates: Certificates | None = None,
) -> None:
    spool, watches = Spool(settings.state_dir), [Watch(source, settings) for source in settings.sources]

    def inventory() -> Inventory | None:
        """Only when every backend has been looked at, since a cell that is left out goes stale."""
        reports = [watch.report for watch in watches if watch.report]
        hindrance = "" if settings.attended else runner.hindrance()  # there, it ends the run and is shown
        return Inventory(backends=reports, hindrance=hindrance) if len(reports) == len(watches) else None

    def on_news() -> None:
        if certificates:
            certificates.see([watch.report for watch in watches if watch.report])
        link.send_news()

    link = Link(node, settings, spool, inventory, certificates)
    runner = Runner(settings, watches, spool, drain, on_news)

    async def work() -> None:
        await run_together(*(watch.check() for watch in watches))
        runner.close_interrupted()
        on_news()
        checks = [] if settings.attended else [watch.keep_checking(on_news) for watch in watches]
        await run_together(_take_runs(link, runner, drain, settings), link.keep_reporting(), *checks)

    await run_together(connect(link), work())


async def _take_runs(link: Link, runner: Runner, drain: Drain, settings: Settings) -> None:
    while True:
        task = None
        patience_s = settings.check_interval_s if drain.hindrance else _LINGER_S if drain.is_owed else None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience_s):
                task = await link.next_task()
        await (runner.carry_out(task) if task else drain.restore())
