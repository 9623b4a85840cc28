"""A fleet of real processes on loopback, driven through the command line."""

import contextlib
import json
import os
import random
import shutil
import signal
import socket
import sqlite3
import subprocess
import threading

import grpc
import psutil
import psycopg

from ctxcert.v1 import admin_service_pb2 as admin_pb
from ctxcert.v1.admin_service_pb2_grpc import AdminServiceStub
from ctxcert.v1.certificate_pb2 import STATUS_VALID
from ctxcert.v1.identity_service_pb2 import ROLE_AGENT
from ctxcert.v1.record_pb2 import Record
from ctxcert.v1.run_pb2 import RunEnd
from ctxcert_aggregator.policy.file import load_policy
from tests.support.command import CTXCERT, ctxcert, environment, is_running, wait_until, write_policy


def free_ports(count):
    """Below those that the kernel hands out, so that nothing takes one while its server restarts."""
    ports = []
    while len(ports) < count:
        port = random.SystemRandom().randrange(15000, 30000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports += [port] * (port not in ports)
    return ports


def rows(location, statement, *values):
    """Straight from the database, and not through the store."""
    if isinstance(location, str):
        with psycopg.connect(location) as db:
            cursor = db.execute(statement.replace("?", "%s"), values or None)
            return cursor.fetchall() if cursor.description else []
    with contextlib.closing(sqlite3.connect(location, timeout=30)) as db, db:
        return db.execute(statement, values).fetchall()


class Service:
    def __init__(self, folder, kind, name):
        self.kind, self.state, self.log = kind, folder / name, folder / f"{name}.log"
        self.config = folder / f"{name}.toml"
        self.where = ["--config", self.config, "--state-dir", self.state]
        self.process = None

    def start(self, prefix=(), **env):
        with self.log.open("ab") as log:
            argv = [*prefix, CTXCERT, self.kind, "run", *self.where]
            self.process = subprocess.Popen(argv, stderr=log, env=environment(**env), start_new_session=True)
        return self

    def stop(self, number=signal.SIGTERM):
        """Also sees that nothing it started outlives it."""
        if self.process and self.process.poll() is None:
            children = psutil.Process(self.process.pid).children(recursive=True)
            self.process.send_signal(number)
            self.process.wait(30)
            wait_until(lambda: not any(map(is_running, children)), 20)

    def said(self, words):
        return self.log.read_text().count(words)


class Fleet:
    def __init__(self, folder, database=None):
        self.folder, self.database = folder, database
        self.port, self.join_port, self.replica_port = free_ports(3)
        self.aggregator = Service(folder, "aggregator", "aggregator")
        self.services = [self.aggregator]

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        for service in reversed(self.services):
            service.stop(signal.SIGKILL)
        logs = self.logs()
        if kind or "Traceback" in logs:
            print(logs[-20_000:])
        assert "Traceback" not in logs

    def logs(self):
        return "".join(service.log.read_text() for service in self.services if service.log.exists())

    def start(self, config='level = "quick"', policy=None):
        shared = f'database = "{self.database}"\nreplicas = ["127.0.0.1:{self.replica_port}"]'
        config = f"{shared}\n{config}" if self.database else config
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
        """Started, as docs/replicas.md says."""
        replica = Service(self.folder, "aggregator", f"replica{len(self.services)}")
        self.services.append(replica)
        replica.state.mkdir(mode=0o700)
        shutil.copy(self.aggregator.state / "authority.pem", replica.state)
        replica.address = f"127.0.0.1:{self.replica_port}"
        known = f'database = "{self.database}"\nreplicas = ["127.0.0.1:{self.port}", "{replica.address}"]'
        replica.config.write_text(f'address = "{replica.address}"\njoin_port = {free_ports(1)[0]}\n{known}\n{config}')
        replica.start()
        wait_until(lambda: replica.said("aggregator ready"))
        return replica

    def agent(self, name, url, backend="raw = true", top="", interval_s=0.3):
        """Joined, and not yet started."""
        agent = Service(self.folder, "agent", name)
        self.services.append(agent)
        agent.config.write_text(f'check_interval_s = {interval_s}\n{top}\n[[backends]]\nurl = "{url}"\n{backend}\n')
        agent.joined = ctxcert("agent", "join", self.token(), "--name", name, *agent.where)
        assert agent.joined.status == 0, agent.joined.stderr
        return agent

    def token(self):
        return self.call(
            "CreateToken", admin_pb.CreateTokenRequest(role=ROLE_AGENT, uses=1, lifetime_s=600)
        ).join_string

    def command(self, *arguments):
        return ctxcert(*arguments, "--state-dir", self.aggregator.state)

    def json(self, *arguments):
        return json.loads(self.command(*arguments, "--json").stdout)

    def call(self, method, request, on=None):
        """For polling, where a process for each look would starve the fleet."""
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
        return {f"{run}/{index}" for run, index in self.rows("SELECT run_id, position FROM samples")}

    def check_evidence(self):
        """Every run has all the samples that its agent took, once each, and records rest on such runs alone."""
        stored, whole = self.stored(), set()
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


class Relay:
    """A network between an agent and the aggregator, which can be cut."""

    def __init__(self, port):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._port, self._open, self.is_cut = port, [], False
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self.is_cut = True
        for end in self._open:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.cut()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                far = socket.socket()
                if self.is_cut or far.connect_ex(("127.0.0.1", self._port)):
                    near.close()
                    far.close()
                    continue
                self._open += [near, far]
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    @staticmethod
    def _pump(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
        source.close()


@contextlib.contextmanager
def small_disk(path):
    """A file system of its own at `path`, and a function that fills it. Needs root."""
    path.mkdir()
    if os.geteuid() or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m,mode=700", "tmpfs", path]).returncode:
        raise PermissionError("cannot mount a small file system")

    def fill():
        with contextlib.suppress(OSError), (path / "filler").open("ab", buffering=0) as filler:
            while filler.write(bytes(4096)):
                pass

    try:
        yield fill, (path / "filler").unlink
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)
