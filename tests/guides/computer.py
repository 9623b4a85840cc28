"""A host on which a guide is followed. It has the installed package, and all of its files are in one folder.

A command is run as the page has it, apart from addresses, ports, folders and time budgets. systemd is not running for
these folders, so this file starts and stops the services where systemd would.
"""

import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import tomlkit

from tests.support.command import wait_until
from tests.support.fleet_processes import Service
from tests.support.network import free_ports

# The built-in profile, without its ten minutes under load.
SHORT_PROFILE = "[profiles.agentic]\nleast_load_s = 0"
_SYSTEM_FOLDERS = ["/etc/ctxcert", "/var/lib", "/srv/backups", "/src/ctxcert"]
# For root, the default folders are those of the real system. So every command is told its folders.
_CTXCERT = """
ctxcert() {
    case "$1 $2" in
        *" install") set -- "$@" --root "$HOST/image" ;;
        "aggregator "*) set -- "$@" --config "$HOST/etc/ctxcert/aggregator.toml" --state-dir "$STATE" ;;
        "agent "* | "doctor ") set -- "$@" --config "$HOST/etc/ctxcert/agent.toml" --state-dir "$STATE" ;;
        "certify "*) set -- "$@" --policy "$HOST/short.toml" --state-dir "$STATE" ;;
        "fit "*) ;;
        *) set -- "$@" --state-dir "$STATE" ;;
    esac
    command $PROGRAM "$@"
}
"""


class Computer:
    def __init__(self, folder, installed, contenox, kind=None):
        """`kind` is the service that it will run, if any."""
        self.folder = folder
        self.home = folder / "home"
        self.kind = kind
        for name in ["/home", "/image", "/bin", *_SYSTEM_FOLDERS]:
            self.path(name).mkdir(parents=True)
        (folder / "bin/contenox").symlink_to(contenox)
        (folder / "short.toml").write_text(SHORT_PROFILE)
        self.state = self.path(f"/var/lib/ctxcert-{kind}") if kind else self.home / ".local/state/ctxcert"
        self.replacements = {name: f"{folder}{name}" for name in _SYSTEM_FOLDERS}
        self.replacements["[profiles.agentic]"] = SHORT_PROFILE
        self.env = installed.environment(
            HOME=str(self.home), HOST=str(folder), STATE=str(self.state), PROGRAM="ctxcert"
        )
        self.env["PATH"] = f"{folder}/bin:{self.env['PATH']}"
        self.service = Service(folder, kind, "service")

    def path(self, name):
        """Return where a file of the page is."""
        return Path(f"{self.folder}{name}") if name.startswith("/") else self.home / name

    def run(self, command, status=0):
        """Run one line of a page, and return what it printed."""
        if match := re.fullmatch(rf"systemctl (start|stop|restart) ctxcert-{self.kind}", command):
            self._systemctl(match[1])
            return ""
        argv = ["sh", "-ec", _CTXCERT + self._localised(command)]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(argv, cwd=self.home, env=self.env, text=True, timeout=800, **pipes)
        printed = done.stdout.replace(f"{self.folder}/image", "").replace(str(self.home), "~")
        printed = printed.replace(str(self.folder), "")
        print(f"$ {command}\n{printed}")
        assert done.returncode == status, command
        assert "Traceback" not in printed
        self._act_as_systemd(command)
        return printed

    def save(self, name, text):
        """Write a file of the page. The keys of a config file are added to those that it has."""
        path = self.path(name)
        text = self._localised(text)
        if name.startswith("/etc/") and path.exists():
            text = tomlkit.dumps(tomllib.loads(path.read_text()) | tomllib.loads(text))
        path.write_text(text)

    def _localised(self, text):
        pattern = "|".join(map(re.escape, self.replacements))
        return re.sub(pattern, lambda match: self.replacements[match[0]], text)

    def _act_as_systemd(self, command):
        """`init` and `join` start an installed service. `install` makes its folder, or restarts it if it runs."""
        if re.match("ctxcert (aggregator init|agent join)", command):
            self._systemctl("start")
        elif command == f"ctxcert {self.kind} install":
            self.state.mkdir(mode=0o700, exist_ok=True)
            if self.service.process:
                self._systemctl("restart")

    def _systemctl(self, verb):
        if verb != "start":
            self.service.stop()
        if verb != "stop":
            self._start()

    def _start(self):
        config = f"/etc/ctxcert/{self.kind}.toml"
        if self.kind == "aggregator":
            join_port, dashboard_port = free_ports(2)
            self.save(config, f"join_port = {join_port}\ndashboard.port = {dashboard_port}")
        else:
            self.save(config, "check_interval_s = 2")
        service = self.service
        service.log.touch()
        starts = service.said(f"{self.kind} ready")
        argv = [*shlex.split(self.env["PROGRAM"]), self.kind, "run", "--config", self.path(config)]
        with service.log.open("ab") as log:
            service.process = subprocess.Popen(
                [*argv, "--state-dir", self.state], cwd=self.folder, env=self.env, stderr=log
            )
        if self.kind == "aggregator":
            wait_until(lambda: service.said("aggregator ready") > starts)
