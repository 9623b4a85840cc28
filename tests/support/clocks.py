"""Clocks that a test can set: the true one, and one each for an aggregator and an agent in this process."""

import contextlib
import contextvars
import sys
import time
from datetime import datetime

DAY_S = 86_400
_host = contextvars.ContextVar("host", default="")


class Clocks:
    """The true time starts `spare_s` in the past, so that it can skip ahead and never pass the machine's clock."""

    def __init__(self, monkeypatch, spare_s=0):
        self.spare_s = spare_s
        self.wrong_by_s = {"": 0, "aggregator": 0, "agent": 0}
        clocks = self

        class Shifted(datetime):
            @classmethod
            def now(cls, tz=None):
                return datetime.fromtimestamp(clocks.time(), tz)

        # TLS goes by the machine's clock, so the authority keeps to it as well.
        for name, module in list(sys.modules.items()):
            is_ours = name.startswith("ctxcert") or name == "tests.support.fleet_in_process"
            if is_ours and not name.endswith(".authority") and vars(module).get("datetime") is datetime:
                monkeypatch.setattr(module, "datetime", Shifted)
        monkeypatch.setattr("ctxcert.answers.servicer.time", self)
        monkeypatch.setattr("ctxcert_aggregator.scheduler.clock.time", self)

    def time(self):
        return time.time() - self.spare_s + self.wrong_by_s[_host.get()]

    def monotonic(self):
        return time.monotonic() - self.spare_s

    def skip(self, seconds):
        """Let time pass for everyone."""
        assert seconds <= self.spare_s
        self.spare_s -= seconds

    @contextlib.contextmanager
    def on(self, host):
        """Go by a host's clock in this block, and in every task that it starts."""
        token = _host.set(host)
        try:
            yield
        finally:
            _host.reset(token)


def hurry(monkeypatch):
    """Have the aggregator renew statements and look at its clock many times a second."""
    monkeypatch.setattr("ctxcert_aggregator.rpc.statements._ROUND_S", 0.05)
    monkeypatch.setattr("ctxcert_aggregator.rpc.certificates._RENEW_EVERY_S", 0.1)
    monkeypatch.setattr("ctxcert_aggregator.scheduler.clock._LOOK_EVERY_S", 0.05)
