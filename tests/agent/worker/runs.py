"""Runs for the worker's tests, and what comes of them."""

from dataclasses import dataclass

from ctxcert.facts import known
from ctxcert.messages import label
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.fact_pb2 import FACT_SOURCE_BACKEND
from ctxcert.v1.policy_pb2 import Budget, Workload
from ctxcert.v1.run_pb2 import Run, Step

TIER = 1024
WORKLOAD = Workload(output_tokens=8, suffix_tokens=48, history_turns=3, seed=7)
PINNED = known(FACT_SOURCE_BACKEND, model_digest="sha256:00", template_digest="sha256:01")
PATIENT = Budget(first_output_ms=60_000, turn_ms=60_000)
IMPATIENT = Budget(first_output_ms=50, turn_ms=50)  # only for turns that the backend never answers


def step(kind, count=1, **fields):
    return Step(kind=f"TURN_KIND_{kind.upper()}", count=count, **fields)


def run_of(*steps, **fields):
    defaults = {
        "id": "run-1",
        "tier_tokens": TIER,
        "workload": WORKLOAD,
        "cold_cutoff": PATIENT,
        "warm_cutoff": PATIENT,
        "untimed_limit_ms": 60_000,
    }
    return Run(steps=steps, **(defaults | fields))


def on_timed_turns(fault):
    """Return a script's `on_turn` that gives every timed turn this fault."""
    return lambda turn: fault if turn.is_timed else None


@dataclass
class Outcome:
    samples: list
    error: pb.Error | None

    @property
    def kinds(self):
        return [label(pb.TurnKind, sample.kind) for sample in self.samples]

    def each(self, field):
        return [getattr(sample, field) for sample in self.samples]
