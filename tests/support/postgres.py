"""A real PostgreSQL server of our own, on loopback."""

import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.support.command import wait_until
from tests.support.network import free_port


class Postgres:
    def __init__(self, initdb, *settings):
        self._programs = Path(initdb).resolve().parent
        self._settings = settings
        self._folder = Path(tempfile.mkdtemp(prefix="postgres-", dir="/tmp"))
        self._user = {"user": "nobody"} if os.geteuid() == 0 else {}  # it refuses to be root
        if self._user:
            shutil.chown(self._folder, "nobody")
        self.port = free_port()
        self._numbers = itertools.count()
        self._process = None

    def __enter__(self):
        options = ["--no-sync", "--auth=trust", "--username=test", "--encoding=UTF8", "--locale=C"]
        initdb = [self._programs / "initdb", *options, self._folder / "data"]
        subprocess.run(initdb, cwd="/", check=True, stdout=subprocess.DEVNULL, **self._user)
        self.start()
        return self

    def __exit__(self, *_):
        self.stop(signal.SIGQUIT)
        shutil.rmtree(self._folder)

    def start(self):
        settings = [f"port={self.port}", "listen_addresses=127.0.0.1", "unix_socket_directories=", *self._settings]
        argv = [self._programs / "postgres", "-D", self._folder / "data", *(f"--{each}" for each in settings)]
        self._process = subprocess.Popen(argv, cwd="/", stderr=subprocess.DEVNULL, **self._user)
        wait_until(self._answers)

    def stop(self, number=signal.SIGINT):
        """Stop the server. SIGQUIT is a crash: the next start recovers from the log."""
        if self._process.poll() is None:
            self._process.send_signal(number)
            self._process.wait(60)

    def _answers(self):
        assert self._process.poll() is None, "PostgreSQL did not start"
        try:
            psycopg.connect(self.url("postgres")).close()
        except psycopg.OperationalError:
            return False
        return True

    def url(self, name):
        return f"postgresql://test@127.0.0.1:{self.port}/{name}"

    def new_database(self):
        name = f"fleet{next(self._numbers)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)
