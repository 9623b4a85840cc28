"""The files that ops install, and what a wrong config file is told."""

import plistlib
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from ctxcert.errors import ConfigError
from ctxcert.text.toml import load_toml
from ctxcert_agent.config import AgentFile, BackendSection, load_settings
from ctxcert_aggregator.config.file import AggregatorConfig
from ctxcert_aggregator.policy.file import load_policy
from ctxcert_aggregator.rules.windows import Window
from tests.support.command import CTXCERT

ROOT = Path(__file__).parents[1]
BACKEND = '[[backends]]\nurl = "127.0.0.1:1"\n'
WINDOW = 'address = "a"\n[[windows]]\nstart = "22:00"\n'


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd-analyze is not installed")
@pytest.mark.parametrize(("service", "highest"), [("aggregator", 2.5), ("agent", 3.5)])
def test_the_units_are_sound_and_hardened(folder, service, highest):
    unit = folder / f"ctxcert-{service}.service"
    unit.write_text((ROOT / "systemd" / unit.name).read_text().replace("/opt/ctxcert/bin/ctxcert", CTXCERT))

    verified = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    scored = subprocess.check_output(["systemd-analyze", "security", "--offline=true", unit], text=True)

    assert (verified.returncode, [line for line in verified.stderr.splitlines() if "ctxcert" in line]) == (0, [])
    assert float(re.search(r"Overall exposure level for \S+ (\d+\.\d)", scored)[1]) <= highest


def test_the_examples_load(folder):
    deploy = ROOT / "deploy"

    assert len(load_toml(deploy / "aggregator.toml", AggregatorConfig).windows) == 3
    assert load_settings(deploy / "agent.toml", folder).sources[1].target.url.startswith("file:///home/")
    assert list(load_policy(deploy / "policy.toml")) == ["agentic", "interactive"]
    assert "agent run" in plistlib.loads((deploy / "ctxcert.agent.plist").read_bytes())["ProgramArguments"][-1]


def test_every_config_key_is_in_the_docs():
    keys = {key for model in (AggregatorConfig, Window, AgentFile, BackendSection) for key in model.model_fields}

    assert keys - set(re.findall(r"`\[*(\w+)\]*`", (ROOT / "docs/reference/config.md").read_text())) == set()


@pytest.mark.parametrize(
    ("model", "text", "words"),
    [
        (AggregatorConfig, "", "address is missing"),
        (AggregatorConfig, 'address = "https://a"', "is not an address"),
        (AggregatorConfig, 'address = "0.0.0.0"', "the address that agents dial"),
        (AggregatorConfig, 'address = "a:1"\njoin_port = 1', "join_port must be another port"),
        (AggregatorConfig, 'address = "a"\nmax_run = 1', "line 2: unknown key max_run; the nearest is max_runs"),
        (AggregatorConfig, f'{WINDOW}end = "6am"\ntimezone = "UTC"', "line 4: windows.end: '6am' is not a time"),
        (AggregatorConfig, f'{WINDOW}end = "6:00"\ntimezone = "Berlin"', "'Berlin' is not a time zone"),
        (AggregatorConfig, f'{WINDOW}end = "6:00"\ntimezon = "UTC"', "the nearest is timezone"),
        (AgentFile, f'{BACKEND}drain = ["x"]', "drain and restore go together"),
        (AgentFile, f'{BACKEND}kind = "olama"', "'olama' is none of"),
        (AgentFile, f"{BACKEND}facts.memory_byte = 1", "the nearest is 'memory_bytes'"),
        (AgentFile, f"{BACKEND}{BACKEND}", "is listed twice"),
        (AgentFile, '[[backends]]\nurl = "~/.contenox/modeld.lease"', "must be an absolute path"),
    ],
)
def test_a_wrong_config_is_named(folder, model, text, words):
    (folder / "config.toml").write_text(text)

    with pytest.raises(ConfigError, match=words):
        load_toml(folder / "config.toml", model)
