"""An outage of the aggregator that leaves samples in an agent's spool."""

import threading

from ctxcert.v1 import admin_service_pb2 as admin_pb
from tests.released.recordings import spooled_samples
from tests.support.command import wait_until

PATIENCE_S = 240
SAMPLES_BEFORE_OUTAGE = 2
SAMPLES_IN_SPOOL = 5


def stop_aggregator_during_a_run(fleet, agent, backend):
    """Has the agent measure again, and leaves it waiting for a turn, with some samples acknowledged and some not."""
    wait_until(lambda: not (agent.state / "spool").exists())
    aggregator_stopped = threading.Event()
    turns_before = len(backend.turns)

    def hold(turn):
        taken = turn.number - turns_before
        if taken == SAMPLES_BEFORE_OUTAGE:
            aggregator_stopped.wait(PATIENCE_S)
        elif taken == SAMPLES_IN_SPOOL:
            backend.closing.wait(PATIENCE_S)

    stored = len(fleet.stored())
    backend.script.on_turn = hold
    fleet.call("Recertify", admin_pb.RecertifyRequest(selector=admin_pb.Selector(nodes=[agent.state.name])))
    wait_until(lambda: len(fleet.stored()) >= stored + SAMPLES_BEFORE_OUTAGE, PATIENCE_S)
    fleet.aggregator.stop()
    aggregator_stopped.set()
    wait_until(lambda: len(spooled_samples(agent)) == SAMPLES_IN_SPOOL, PATIENCE_S)
