"""What work needs is read from its message."""

from ctxcert import abilities
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.agent_service_pb2 import Hello
from ctxcert.v1.run_pb2 import STAGE_CONFIRM, Run


def test_work_needs_each_field_that_is_set_and_each_value_in_use():
    run = Run(workload={"seed": 3}, steps=[{"kind": pb.TURN_KIND_PROBE, "probe_kinds": [pb.PROBE_KIND_LOOKUP]}])

    assert abilities.needed_for(run) == {
        "Run.workload",
        "Workload.seed",
        "Run.steps",
        "Step.kind",
        "TURN_KIND_PROBE",
        "Step.probe_kinds",
        "PROBE_KIND_LOOKUP",
    }


def test_the_aggregators_bookkeeping_needs_nothing_of_an_agent():
    assert abilities.needed_for(Run(stage=STAGE_CONFIRM, steps=[{"evidence_before": 3}])) == {"Run.steps"}


def test_an_agent_that_lists_nothing_can_do_what_the_release_could():
    assert abilities.abilities_of(Hello()) == abilities.UNSTATED


def test_an_agent_that_lists_abilities_has_only_those():
    stated = abilities.abilities_of(Hello(abilities=["TURN_KIND_COLD"]))

    assert abilities.missing({"TURN_KIND_WARM", "TURN_KIND_COLD", "Run.id"}, stated) == ["Run.id", "TURN_KIND_WARM"]
