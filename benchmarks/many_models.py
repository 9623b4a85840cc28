"""What a node with many models costs, against release 0.2.0. Run from the checkout's root.

The first check is each version's own, on a scripted Ollama. Then a scripted agent earns a record for each model from
each version's aggregator, while an agent's answer cache follows the watch over TLS.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from ctxcert.trust import joining
from ctxcert.v1.admin_service_pb2 import ApplyPolicyRequest
from ctxcert_agent.uplink.answer_cache import AnswerCache
from ctxcert_agent.uplink.answer_feed import follow_answers
from ctxcert_aggregator.policy.file import load_policy
from tests.released.source import ReleasedSource, released_source
from tests.support.command import environment, wait_until, write_policy
from tests.support.fleet_in_process import ScriptedAgent, cell, until
from tests.support.fleet_processes import Fleet
from tests.support.scripted import Scripted

_TODAYS_IMPORTS = """
from ctxcert_agent.cells.poller import BackendPoller
from ctxcert_agent.config import CellSource, Settings
from ctxcert_agent.target import Target
"""
_RELEASED_IMPORTS = """
from ctxcert_agent.config import Target
from ctxcert_agent.fleet.settings import Settings, Source as CellSource
from ctxcert_agent.fleet.watch import Watch as BackendPoller
"""
_FIRST_CHECK = """
import asyncio, json, pathlib, sys, time
poller = BackendPoller(CellSource(Target(sys.argv[1])), Settings(pathlib.Path(sys.argv[2]), [], {}))
started = time.process_time()
asyncio.run(poller.check())
print(json.dumps([len(poller.found), time.process_time() - started]))
"""


def first_check(models: int, release: ReleasedSource | None) -> dict[str, float]:
    server = Scripted(dialect="ollama", models=tuple(f"model-{number}:8b" for number in range(models)))
    program = (_RELEASED_IMPORTS if release else _TODAYS_IMPORTS) + _FIRST_CHECK
    env = environment(**release.env) if release else environment()
    with tempfile.TemporaryDirectory() as folder:
        printed = subprocess.check_output([sys.executable, "-P", "-c", program, server.url, folder], env=env, text=True)
    server.die()
    found, busy_s = json.loads(printed.splitlines()[-1])
    assert found == models, printed
    return {"First check: requests": len(server.paths), "First check: processor, ms": busy_s * 1000}


class CountedChannel:
    """Counts the bytes of the messages that a channel's streams receive."""

    def __init__(self, channel) -> None:
        self._channel = channel
        self.unary_unary = channel.unary_unary
        self.received_bytes = 0

    def unary_stream(self, method, *, response_deserializer, **options):
        def count(data: bytes):
            self.received_bytes += len(data)
            return response_deserializer(data)

        return self._channel.unary_stream(method, response_deserializer=count, **options)


async def earn_records(fleet: Fleet, models: int) -> int:
    """Return the bytes that the node's watch has carried by the time that each model has a record."""
    home = fleet.folder / "agent"
    home.mkdir()
    identity = await joining.join(joining.parse_join_string(fleet.token()), "a", home, as_agent=True)
    agent = ScriptedAgent(None, identity, [cell(f"model-{number}") for number in range(models)])
    cache = AnswerCache("a", home, home / "keys.pem")
    cache.update_cells([])

    async def keep_working() -> None:
        while True:
            await agent.carry_out()

    async def has_all_records() -> bool:
        return sum(bool(answer.sequence) for answer in await cache.answers("a")) == models

    await agent.connect()
    async with identity.channel() as channel, asyncio.TaskGroup() as group:
        counted = CountedChannel(channel)
        tasks = [group.create_task(keep_working()), group.create_task(follow_answers(counted, cache))]
        await until(has_all_records, 600)
        for task in tasks:
            task.cancel()
    await agent.hang_up()
    return counted.received_bytes


def records(models: int, release: ReleasedSource | None) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder, Fleet(Path(folder)) as fleet:
        if release:
            start_released(fleet, release)
        else:
            fleet.start()
        process = psutil.Process(fleet.aggregator.process.pid)
        before_s = sum(process.cpu_times()[:2])
        sent_bytes = asyncio.run(earn_records(fleet, models))
        busy_s = sum(process.cpu_times()[:2]) - before_s
    return {"Records: watch, kB": sent_bytes / 1000, "Records: aggregator's processor, ms": busy_s * 1000}


def start_released(fleet: Fleet, release: ReleasedSource) -> None:
    service = fleet.aggregator
    service.config.write_text(f'address = "127.0.0.1:{fleet.port}"\njoin_port = {fleet.join_port}\nlevel = "quick"')
    assert release.ctxcert("aggregator", "init", *service.where).status == 0
    release.start(service)
    wait_until(lambda: service.said("aggregator ready"))
    fleet.call("ApplyPolicy", ApplyPolicyRequest(profiles=load_policy(write_policy(fleet.folder)).values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, nargs="+", default=[30, 60])
    counts = parser.parse_args().models
    print("| Models | Figure | 0.2.0 | Now | Of 0.2.0 |")
    print("|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        release = released_source(folder)
        for models in counts:
            before = first_check(models, release) | records(models, release)
            now = first_check(models, None) | records(models, None)
            for name, figure in now.items():
                ratio = figure / before[name]
                print(f"| {models} | {name} | {before[name]:,.0f} | {figure:,.0f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
