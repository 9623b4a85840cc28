"""When a long-running reader looks at its identity."""

import time

from ctxcert.rpc.dialling import CallFailed
from ctxcert.trust import renewal


def test_it_looks_every_ten_minutes_and_a_failure_is_only_logged(monkeypatch, caplog, tmp_path):
    looked_at_s = []

    def fail(*_):
        looked_at_s.append(time.monotonic())
        raise CallFailed(None, "no answer")

    renewer = renewal.Renewer()
    with monkeypatch.context() as patch:
        patch.setattr(renewal, "renew_if_needed", fail)
        for now_s in range(0, 1300, 100):
            patch.setattr(time, "monotonic", lambda now_s=now_s: now_s)
            renewer.look_if_due(None, tmp_path, deadline=now_s + 2)

    assert looked_at_s == [0, 600, 1200]
    assert "no answer" in caplog.text
