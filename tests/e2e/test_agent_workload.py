"""The agent workload through whole commands, with a stand-in for contenox."""

import pytest

from tests.support.command import AGENT, DECLARED, DECLARED_TOML, WITH_QUALITY, ctxcert, wait_until
from tests.support.tool_backend import Tools, right_call


@pytest.mark.long
def test_a_tier_that_the_tools_fill_is_passed_over_and_the_report_shows_the_agent(
    certify, tool_backend, stand_in_agent, tmp_path
):
    arguments = ["--contenox", stand_in_agent(), "--tiers", "1k,4k", "--report", tmp_path / "report.md"]

    result = certify(tool_backend().url, *arguments, policy=AGENT)

    assert (result.status, result.record["provisional_context"]) == (0, 4096)
    assert "Scope: agent workload with the stock agent" in result.record["summary"]
    assert "8 tools take" in result.said("agent_room")
    assert "## The agent and its tools" in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize(
    ("arguments", "policy", "words"),
    [
        (["--raw"], AGENT, "cannot be used with --raw"),
        (["--contenox", "sh", "--agent", "lean"], {}, '--agent needs a profile with workload = "agent"'),
        (["--contenox", "sh", "--agent", "gone.md"], AGENT, "there is no file gone.md"),
    ],
)
def test_options_that_do_not_go_with_the_workload_are_refused(certify, arguments, policy, words):
    result = certify("http://127.0.0.1:9", *arguments, policy=policy)

    assert result.status == 2
    assert words in result.stderr


@pytest.mark.long
def test_calls_that_break_at_depth_get_a_certificate_for_the_tier_below(certify, tool_backend, stand_in_agent):
    def calls(tool, path, turn):
        return right_call(tool, path, turn) if len(turn.prompt) < 4096 else "<tool_call>"

    arguments = ["--contenox", stand_in_agent(), "--agent", "lean", "--tiers", "4k,8k", "--level", "full", *DECLARED]

    result = certify(tool_backend(Tools(calls=calls)).url, *arguments, policy=AGENT | WITH_QUALITY)

    assert (result.record["certified_context"], result.tier(8192)["failed_gates"]) == (4096, ["tool_calls"])
    assert result.record["scope"]["agent"] == result.record["cell"]["facts"]["agent_digest"]["text"]
    assert "with a custom agent" in result.record["summary"]


@pytest.mark.long
def test_a_fleet_certifies_the_agent_that_a_backend_names(fleet, tool_backend, stand_in_agent):
    fleet.start(config="", policy=AGENT | WITH_QUALITY | {"tiers": [4096]})
    backend = f'contenox = "{stand_in_agent()}"\nagent = "lean"\n{DECLARED_TOML}'
    agent = fleet.agent("a", tool_backend().url, backend=backend, interval_s=1).start()

    wait_until(lambda: any(each.certified_context == 4096 for each in fleet.valid()), 300)

    fleet.check_evidence()
    wait_until(lambda: ctxcert("pick", "--context", "4k", "--socket", agent.state / "agent.sock").status == 0)
    settings = ctxcert("settings", "--socket", agent.state / "agent.sock", "--contenox-home", fleet.folder)
    assert "measured" in settings.stdout
