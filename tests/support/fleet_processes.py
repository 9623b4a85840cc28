"""A fleet of processes on loopback, driven through the command line."""

import contextlib
import json
import shutil
import signal
import sqlite3
import subprocess

import grpc
import psycopg

from ctxcert.v1 import admin_service_pb2 as admin_pb
from ctxcert.v1.admin_service_pb2_grpc import AdminServiceStub
from ctxcert.v1.certificate_pb2 import STATUS_VALID
from ctxcert.v1.identity_service_pb2 import ROLE_AGENT
from ctxcert.v1.record_pb2 import Record
from ctxcert.v1.run_pb2 import RunEnd
from ctxcert_aggregator.policy.file import load_policy
from tests.support import warm
from tests.support.command import command_line, ctxcert, environment, is_running, wait_until, write_policy
from tests.support.network import free_port, free_ports


def rows(location, statement, *values):
    """Return the rows of a statement, straight from the database and not through the store."""
    if isinstance(location, str):
        with psycopg.connect(location) as db:
            cursor = db.execute(statement.replace("?", "%s"), values or None)
            return cursor.fetchall() if cursor.description else []
    with contextlib.closing(sqlite3.connect(location, timeout=30)) as db, db:
        return db.execute(statement, values).fetchall()


class Service:
    """An agent or an aggregator, with its config, state and log in `folder`."""

    def __init__(self, folder, kind, name, real_process=True):
        self.kind = kind
        self.real_process = real_process
        self.state = folder / name
        self.log = folder / f"{name}.log"
        self.config = folder / f"{name}.toml"
        self.where = ["--config", self.config, "--state-dir", self.state]
        self.process = None

    def start(self, prefix=(), **env):
        env = environment(**env)
        argv = command_line([self.kind, "run", *self.where], env, self.real_process)
        with self.log.open("ab") as log:
            self.process = subprocess.Popen([*prefix, *argv], stderr=log, env=env, start_new_session=True)
        return self

    def stop(self, number=signal.SIGTERM):
        """End it with a signal, and check that nothing it started outlives it."""
        if self.process and self.process.poll() is None:
            children = warm.descendants(self.process.pid)
            self.process.send_signal(number)
            self.process.wait(30)
            wait_until(lambda: not any(map(is_running, children)), 20)

    def said(self, words):
        """Return how often its log has these words."""
        return self.log.read_text().count(words)


class Fleet:
    """An aggregator and its agents. Without `real_processes` they are forked from a warm server, as commands are."""

    def __init__(self, folder, database=None, real_processes=True):
        self.folder = folder
        self.database = database
        self.real_processes = real_processes
        self.port, self.join_port, self.replica_port = free_ports(3)
        self.services = []
        self.aggregator = self.add_service("aggregator", "aggregator")

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        for service in reversed(self.services):
            service.stop(signal.SIGKILL)
        logs = self.logs()
        if kind or "Traceback" in logs:
            print(logs[-20_000:])
        assert "Traceback" not in logs

    def add_service(self, kind, name):
        """Return a new service, with no config yet. It is stopped with the fleet."""
        service = Service(self.folder, kind, name, self.real_processes)
        self.services.append(service)
        return service

    def logs(self):
        return "".join(service.log.read_text() for service in self.services if service.log.exists())

    def start(self, config='level = "quick"', policy=None):
        """Set up the aggregator, start it and apply the tests' policy."""
        if self.database:
            config = f'database = "{self.database}"\nreplicas = ["127.0.0.1:{self.replica_port}"]\n{config}'
        self.aggregator.config.write_text(f'address = "127.0.0.1:{self.port}"\njoin_port = {self.join_port}\n{config}')
        assert ctxcert("aggregator", "init", *self.aggregator.where).status == 0
        self.start_aggregator()
        profiles = load_policy(write_policy(self.folder, policy)).values()
        self.call("ApplyPolicy", admin_pb.ApplyPolicyRequest(profiles=profiles))

    def start_aggregator(self, **env):
        before = self.aggregator.said("aggregator ready") if self.aggregator.log.exists() else 0
        self.aggregator.start(**env)
        wait_until(lambda: self.aggregator.said("aggregator ready") > before)

    def add_replica(self, config='level = "quick"'):
        """Start a second aggregator on the same database, as docs/guides/run-replicas.md says."""
        replica = self.add_service("aggregator", f"replica{len(self.services)}")
        replica.state.mkdir(mode=0o700)
        shutil.copy(self.aggregator.state / "authority.pem", replica.state)
        replica.address = f"127.0.0.1:{self.replica_port}"
        known = f'database = "{self.database}"\nreplicas = ["127.0.0.1:{self.port}", "{replica.address}"]'
        replica.config.write_text(f'address = "{replica.address}"\njoin_port = {free_port()}\n{known}\n{config}')
        replica.start()
        wait_until(lambda: replica.said("aggregator ready"))
        return replica

    def agent(self, name, url, backend="raw = true", top="", interval_s=0.3):
        """Return an agent that has joined and is not yet started. `backend` and `top` are lines for its config."""
        agent = self.add_service("agent", name)
        agent.config.write_text(f'check_interval_s = {interval_s}\n{top}\n[[backends]]\nurl = "{url}"\n{backend}\n')
        agent.joined = ctxcert("agent", "join", self.token(), "--name", name, *agent.where)
        assert agent.joined.status == 0, agent.joined.stderr
        return agent

    def token(self):
        request = admin_pb.CreateTokenRequest(role=ROLE_AGENT, uses=1, lifetime_s=600)
        return self.call("CreateToken", request).join_string

    def command(self, *arguments):
        return ctxcert(*arguments, "--state-dir", self.aggregator.state)

    def json(self, *arguments):
        return json.loads(self.command(*arguments, "--json").stdout)

    def call(self, method, request, on=None):
        """Call the admin service directly. For polling, where a process for each look would starve the fleet."""
        options = [("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(f"unix:{(on or self.aggregator).state}/admin.sock", options) as channel:
            return getattr(AdminServiceStub(channel), method)(request, timeout=30)

    def certificates(self):
        return self.call("ListCertificates", admin_pb.ListCertificatesRequest()).certificates

    def valid(self):
        return [each for each in self.certificates() if each.status == STATUS_VALID]

    def node(self, name):
        return next(node for node in self.call("ListNodes", admin_pb.ListNodesRequest()).nodes if node.name == name)

    def waits(self, name, words):
        return any(words in job.waiting for job in self.node(name).jobs)

    def rows(self, statement):
        return rows(self.database or self.aggregator.state / "ctxcert.db", statement)

    def stored(self):
        """Return the ids of the stored samples."""
        return {f"{run}/{index}" for run, index in self.rows("SELECT run_id, position FROM samples")}

    def check_evidence(self):
        """Check that every run has all the samples that its agent took, once each, and that records use no others."""
        stored = self.stored()
        whole = set()
        for run, ending in self.rows("SELECT id, ending FROM runs WHERE ending IS NOT NULL AND void = 0"):
            taken = {f"{run}/{index}" for index in range(RunEnd.FromString(ending).sample_count)}
            assert taken == {each for each in stored if each.startswith(run)}
            whole |= taken
        for (data,) in self.rows("SELECT record FROM records"):
            record = Record.FromString(data)
            used = list(record.provenance.sample_ids)
            assert len(used) == len(set(used))
            assert set(used) <= whole
            assert not record.HasField("interruption")
