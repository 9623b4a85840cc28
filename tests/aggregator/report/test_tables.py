"""What the tables stress, and how they align their columns."""

import re

from ctxcert.v1.sample_pb2 import TURN_KIND_COLD
from ctxcert_aggregator.report import comparison_tables, formats, tables
from ctxcert_aggregator.report.comparison import Comparison
from ctxcert_aggregator.report.table import Stressed
from tests.support.simulated_records import finding, record


def stressed(table):
    return [(row[0], value) for row in table.rows for value in row if isinstance(value, Stressed)]


def test_only_the_verdicts_that_failed_are_stressed():
    view = finding()
    failures = [("32k", "fail: first_output, turn"), ("128k", "fail: fit, clamp")]

    assert stressed(tables.latency(view)) == failures
    assert re.findall(r'stressed">(fail[^<]*)<', formats.as_html(view)) == [verdict for _, verdict in failures]


def test_a_weak_depth_is_stressed_and_a_total_that_reads_the_same_is_not():
    made = record()
    quality = made.tiers[0].quality
    del quality.by_depth[:]
    quality.by_depth.add(hits=1, count=9)
    quality.total.CopyFrom(quality.by_depth[0])

    assert stressed(tables.quality(finding(made))) == [("4k", "1/9")]


def test_figures_are_aligned_to_the_right():
    assert "| Context | Tokens | Meaning |\n| --- | --: | --- |\n" in formats.as_markdown(finding())
    assert '<th scope="col">Turns</th><th scope="col" class="figure">Missed</th>' in formats.as_html(finding())


def test_two_turns_have_one_p50_in_the_latency_table_and_the_reuse_table():
    made = record()
    tier = made.tiers[3]
    [row] = [row for row in made.reuse_slope if (row.tier_tokens, row.kind) == (tier.tokens, TURN_KIND_COLD)]

    assert row.count == tier.cold.turn_ms.count == 2
    assert tier.cold.turn_ms.p50 < tier.cold.turn_ms.p95
    assert (row.turn_ms, row.first_output_ms) == (tier.cold.turn_ms.p50, tier.cold.first_output_ms.p50)


def test_a_comparison_marks_both_ways_and_warm_turns_alone_are_no_pass():
    slow = finding(record(slowness=2.2))
    comparison = Comparison(slow, finding())
    by_title = {table.title: table for table in comparison_tables.tables(comparison)}
    outcomes = {tier: texts for tier, *texts in by_title["Tiers"].rows}

    assert outcomes["64k"] == ["not run", "not passed (cold turns not run)"]
    assert 'welcome">16k, better<' in formats.comparison_as_html(comparison)
    assert 'stressed">8k, worse<' in formats.comparison_as_html(Comparison(finding(), slow))
