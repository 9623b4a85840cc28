"""An agent's real link, credentials and answer cache, in the test's process. It measures nothing."""

import asyncio
import contextlib
import dataclasses
import json
from datetime import UTC, datetime, timedelta

from cryptography import x509

from ctxcert.trust.identity import key_pem, new_key, subject_part
from ctxcert.v1.agent_service_pb2 import BackendReport, CellReport, Inventory
from ctxcert.v1.answer_pb2 import STATE_PROVISIONAL
from ctxcert_agent.config import Settings
from ctxcert_agent.runs.spool import Spool
from ctxcert_agent.uplink.answer_cache import AnswerCache
from ctxcert_agent.uplink.credentials import Credentials, machine_digest
from ctxcert_agent.uplink.link import Link
from tests.support.fleet_in_process import cell, until


class LinkedAgent:
    def __init__(self, folder):
        self.folder = folder
        self.cache = None
        self.credentials = None

    @contextlib.asynccontextmanager
    async def running(self, addresses=None):
        self.credentials = Credentials(self.folder, addresses)
        node = self.credentials.node
        self.cache = AnswerCache(node, self.folder, self.folder / "keys.pem")
        reports = [BackendReport(name="backend", cells=[CellReport(cell=cell())])]
        self.cache.update_cells(reports)
        settings = Settings(self.folder, [], {})
        link = Link(node, settings, Spool(self.folder), lambda: Inventory(backends=reports), self.cache)
        task = asyncio.create_task(link.keep_connected(self.credentials))
        try:
            yield self
        finally:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task

    async def answer_once(self, state):
        """Wait until the agent's answer has this state, and return it."""

        async def in_state():
            return [each for each in await self.cache.answers("") if each.state == state]

        [answer] = await until(in_state)
        return answer


async def agent_with_a_record(fleet, name="a"):
    """Return a stopped agent that has a valid record in its cache."""
    scripted = await fleet.agent(name, machine=machine_digest())
    await scripted.finish()
    await scripted.hang_up()
    folder = fleet.folder / f"agent-{name}"
    folder.mkdir()
    scripted.identity.save(folder)
    (folder / "node.json").write_text(json.dumps({"machine": machine_digest(), "generation": scripted.generation}))
    agent = LinkedAgent(folder)
    await until_gone(fleet, name)
    async with agent.running():
        await agent.answer_once(STATE_PROVISIONAL)
    await until_gone(fleet, name)
    return agent


async def until_gone(fleet, name):
    async def has_left():
        return not (await fleet.node(name)).connected

    await until(has_left)


def reissued(identity, authority, issued_in_days):
    """Return the same member's identity, for 90 days from another day or from another CA."""
    key = new_key()
    enrolment = subject_part(identity.certificate, x509.NameOID.SERIAL_NUMBER)
    issued = datetime.now(UTC) + timedelta(days=issued_in_days)
    certificate = authority.client_identity(key.public_key(), identity.name, enrolment, issued, timedelta(days=90))
    return dataclasses.replace(identity, pem=key_pem(key) + certificate.encode())
