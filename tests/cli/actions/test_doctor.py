"""`ctxcert doctor` on a host whose agent has no usable identity."""

import json

import pytest

from ctxcert.errors import ConfigError
from ctxcert_cli.actions import doctor


@pytest.fixture
def tls_result(run, monkeypatch):
    """Runs `doctor` with no config, and returns what it says of TLS."""
    monkeypatch.setattr(doctor, "check_devices", lambda settings: [])

    def check(state_dir):
        status, text = run("doctor", "--json", "--config", "missing.toml", "--state-dir", state_dir)
        assert status == 1
        [result] = [each for each in json.loads(text)["findings"] if each["topic"] == "tls"]
        return result["text"], result["fix"]

    return check


def test_a_missing_identity_comes_with_its_fix(tls_result):
    assert tls_result("state") == (
        "state holds no identity",
        "Run `ctxcert agent join` with a token from `ctxcert token create`.",
    )


@pytest.mark.parametrize(("fix", "shown"), [("", ""), ("stop it; then join", "Stop it; then join.")])
def test_the_wording_of_an_error_does_not_decide_what_its_fix_is(tls_result, monkeypatch, fix, shown):
    def refuse(*_):
        raise ConfigError("a; b is damaged", fix)

    monkeypatch.setattr(doctor, "Credentials", refuse)

    assert tls_result("state") == ("a; b is damaged", shown)
