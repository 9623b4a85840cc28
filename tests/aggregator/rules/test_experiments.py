"""Which runs end a certificate, which replace it, and which are only experiments."""

from dataclasses import replace

import pytest

from ctxcert.v1.policy_pb2 import LEVEL_FULL, LEVEL_QUICK
from ctxcert.v1.sample_pb2 import ERROR_KIND_OUT_OF_MEMORY
from ctxcert_aggregator.judge.climb.ladder import climb_ladder
from ctxcert_aggregator.policy.users import for_users
from ctxcert_aggregator.rules.experiments import evidence_against, evidence_from_fewer_users, takes_the_place_of
from ctxcert_aggregator.rules.staleness import differs_only_by_options
from tests.support.fleet_in_process import cell
from tests.support.simulator import Model, agentic, certify, judge, known_cell, measure

SLOW = Model(late=lambda tier, kind: tier > 4096, late_ms=14_000)  # warm turns at 8k miss a budget of 10 s


@pytest.fixture(scope="module")
def certificate():
    return certify(Model(), agentic(2))


def profile(tiers=(4096, 8192), warm_ms=10_000):
    changed = agentic()
    changed.tiers[:] = tiers
    changed.warm.first_output_ms = warm_ms
    return changed


@pytest.mark.parametrize(
    ("model", "tried", "tier"),
    [
        (Model(), profile(warm_ms=500), None),
        (Model(late=lambda tier, kind: tier > 8192), profile(tiers=[16384]), None),
        (SLOW, profile(), 8192),
        (SLOW, profile(tiers=[6144]), 6144),
        (SLOW, profile(warm_ms=60_000), 8192),
    ],
)
def test_a_run_is_held_to_the_certificates_own_budgets(certificate, model, tried, tier):
    evidence = measure(model, tried, level=LEVEL_QUICK)

    failure = evidence_against(certificate, evidence, climb_ladder(evidence))

    assert (failure and failure.tier) == tier


@pytest.mark.parametrize(
    ("model", "tried", "tier"),
    [(SLOW, profile(), 8192), (Model(), profile(), None), (SLOW, profile(warm_ms=500), None)],
)
def test_a_failure_with_one_user_speaks_against_a_certificate_for_four(certificate, model, tried, tier):
    for_four = type(certificate)(profile=for_users(certificate.profile, 4), certified_context=8192)
    evidence = measure(model, tried, level=LEVEL_QUICK)

    failure = evidence_from_fewer_users(for_four, evidence, climb_ladder(evidence))

    assert (failure and failure.tier) == tier


def test_a_failure_with_more_users_says_nothing_against_a_certificate_for_one(certificate):
    evidence = measure(SLOW, profile(), level=LEVEL_QUICK)
    ladder = climb_ladder(evidence)
    for sample in evidence.at(4096):
        sample.error.kind = ERROR_KIND_OUT_OF_MEMORY
    assert evidence_against(certificate, replace(evidence), ladder)

    assert evidence_against(certificate, replace(evidence, profile=for_users(evidence.profile, 2)), ladder) is None


def test_another_chain_speaks_only_through_faults_of_the_backend(certificate):
    slow = measure(SLOW, profile(), level=LEVEL_QUICK, cell=known_cell())
    slow.cell.id = "with another chain"
    assert evidence_against(certificate, slow, climb_ladder(slow)) is None

    slow.at(8192)[0].window_tokens = 4096
    assert (
        "at 8k, the server's context window is too small (gate clamp)"
        in evidence_against(certificate, slow, climb_ladder(slow)).reason
    )


@pytest.mark.parametrize(
    ("model", "tried", "level", "replaces"),
    [
        (Model(), profile(), LEVEL_QUICK, False),
        (Model(), profile(tiers=[4096]), LEVEL_FULL, False),
        (Model(), profile(warm_ms=500), LEVEL_FULL, False),
        (Model(), profile(tiers=[8192]), LEVEL_FULL, True),
        (Model(late=lambda tier, kind: tier > 4096, late_ms=6000), profile(warm_ms=5000), LEVEL_FULL, True),
    ],
)
def test_only_a_whole_certificate_takes_the_place_of_one(certificate, model, tried, level, replaces):
    assert takes_the_place_of(certificate, certify(model, tried, level=level)) == replaces


def test_a_run_that_was_cut_short_does_not_lower_a_certificate(certificate):
    lower = replace(measure(Model(), profile(tiers=[4096])), profile=profile(), out_of_time=True)

    assert judge(lower).certified_context == 4096
    assert not takes_the_place_of(certificate, judge(lower))


def test_another_route_is_no_change_but_an_upgrade_is():
    certified = cell(contenox_version="v1", chain_digest="ours")

    assert differs_only_by_options(certified, cell())
    assert differs_only_by_options(certified, cell(contenox_version="v1", chain_digest="theirs"))
    assert not differs_only_by_options(certified, cell(contenox_version="v2", chain_digest="ours"))
    assert not differs_only_by_options(certified, cell(backend_version="b2"))
