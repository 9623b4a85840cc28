"""The metrics, and the alert rules that rest on them."""

import inspect
import re
import subprocess
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from ctxcert.v1.certificate_pb2 import STATUS_REVOKED, STATUS_STALE
from ctxcert.v1.run_pb2 import Run
from ctxcert_aggregator.rules import flags
from ctxcert_aggregator.rules.spot_checks import as_kept
from ctxcert_aggregator.store import spots
from ctxcert_aggregator.web import metrics
from tests.support.dashboard import Dashboard, add_cell, add_node, add_record
from tests.support.simulated_records import record
from tests.support.simulator import NOW
from tests.support.spot_checks import small_turn
from tests.support.tools import need

HERE = Path(__file__).parent
RULES = HERE.parents[2] / "deploy" / "alerts.yml"


def scrape(dashboard):
    return [
        sample for family in text_string_to_metric_families(dashboard.get("/metrics").text) for sample in family.samples
    ]


def by_node(samples, name):
    return {
        s.labels["node"]: s.value
        for s in samples
        if s.name == f"ctxcert_{name}" and s.value and s.labels["node"] != "hostile"
    }


def test_the_values(troubled):
    samples = scrape(troubled)

    assert by_node(samples, "certified_context_tokens") == {"healthy": 16384, "expiring": 16384, "downgraded": 8192}
    assert by_node(samples, "provisional_context_tokens") == {"provisional": 16384}
    assert by_node(samples, "certificate_downgraded") == {"downgraded": 1}
    assert by_node(samples, "certificate_stale") == {"stale": 1}
    assert by_node(samples, "agent_unacknowledged_samples") == {"silent": 40}
    assert {"expired", "stale"} & by_node(samples, "certificate_expiry_timestamp_seconds").keys() == {"expired"}
    assert {"node": "silent", "flag": "silent"} in [s.labels for s in samples if s.name == "ctxcert_node_flag"]
    assert all(value.isprintable() and len(value) <= 128 for s in samples for value in s.labels.values())


def test_a_served_cell_is_stale_until_it_has_a_record_again(tmp_path):
    def fill(sql):
        for name in ("revoked", "for-months", "one-twin", "gone", "new", "measured-again"):
            add_node(sql, name)
        add_record(sql, record("revoked"), STATUS_REVOKED)
        add_record(sql, record("for-months", age_days=90), STATUS_STALE, with_cell=False)
        add_cell(sql, record("for-months", driver_version="2"))
        add_record(sql, record("one-twin"), STATUS_STALE)
        add_record(sql, record("one-twin", backend="ollama"))
        add_record(sql, record("gone"), STATUS_STALE, with_cell=False)
        add_cell(sql, record("new"))
        add_record(sql, record("measured-again"), STATUS_STALE, with_cell=False)
        add_record(sql, record("measured-again", driver_version="2"))

    with Dashboard(tmp_path, fill) as dashboard:
        assert by_node(scrape(dashboard), "certificate_stale") == {"revoked": 1, "for-months": 1, "one-twin": 1}


def test_the_time_of_a_cells_last_spot_check(tmp_path):
    issued = record()

    def fill(sql):
        add_node(sql, "gpu-1")
        add_cell(sql, issued)
        spots.start(sql, "gpu-1", Run(cell_id=issued.cell.id))
        spots.add(sql, "gpu-1", issued.cell.id, as_kept(small_turn(), NOW), NOW)

    with Dashboard(tmp_path, fill) as dashboard:
        assert by_node(scrape(dashboard), "spot_check_timestamp_seconds") == {"gpu-1": NOW.timestamp()}


def test_one_node_cannot_make_series_without_end(tmp_path):
    def fill(sql):
        add_node(sql, "gpu-1")
        for number in range(50):
            add_cell(sql, record(model=f"{number}-{'x' * 999}"))

    with Dashboard(tmp_path, fill) as dashboard:
        samples = scrape(dashboard)

    assert len({s.labels["model"] for s in samples if "model" in s.labels}) == metrics.MOST_MODELS
    assert [s.value for s in samples if s.name == "ctxcert_models_omitted"] == [50 - metrics.MOST_MODELS]
    assert sum(s.value for s in samples if s.name == "ctxcert_cells") == 50


def test_every_metric_label_and_flag_that_the_rules_name_exists(troubled):
    labels = {sample.name: set(sample.labels) for sample in scrape(troubled)}
    flags_source = inspect.getsource(flags)
    rules = RULES.read_text().split("- alert:")[1:]

    assert len(rules) == 9
    for rule in rules:
        [name] = set(re.findall(r"ctxcert_\w+", rule))
        assert set(re.findall(r"\$labels\.(\w+)", rule) + re.findall(r'(\w+)="', rule)) <= labels[name]
        assert all(f'"{code}"' in flags_source for code in re.findall(r'flag="(\w+)"', rule))


@pytest.mark.long
def test_promtool_accepts_the_metrics_and_the_rules_fire_when_they_should(troubled):
    for arguments, text in (
        (["check", "metrics"], troubled.get("/metrics").text),
        (["check", "rules", RULES], ""),
        (["test", "rules", HERE / "alert_cases.yml"], ""),
    ):
        done = subprocess.run([need("promtool"), *arguments], input=text, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
