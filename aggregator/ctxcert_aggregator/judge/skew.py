"""What a profile needs of an agent."""

from ctxcert import abilities
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.policy_pb2 import Profile
from ctxcert.v1.run_pb2 import Run
from ctxcert_aggregator.policy.profiles import checks_quality


def needed_by(profile: Profile) -> set[str]:
    """Return the abilities that an agent needs to climb this profile's ladder."""
    run = Run(workload=profile.workload)
    for kind in (
        pb.TURN_KIND_LOAD,
        pb.TURN_KIND_COLD,
        pb.TURN_KIND_WARM,
        pb.TURN_KIND_HISTORY,
        pb.TURN_KIND_NEW_SESSION,
    ):
        run.steps.add(kind=kind)
    if checks_quality(profile):
        run.steps.add(kind=pb.TURN_KIND_PROBE, probe_kinds=[pb.PROBE_KIND_LOOKUP, pb.PROBE_KIND_TWO_STEP])
        run.steps.add(kind=pb.TURN_KIND_EDIT)
    return abilities.needed_for(run)
