"""Live progress on stderr: a status line on a terminal, and one line for each run elsewhere."""

from typing import Self

from rich.console import Console
from rich.text import Text

from ctxcert.facts import text_of
from ctxcert.messages import label, measured
from ctxcert.text.units import format_ms, format_tokens
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.control_service_pb2 import CertifyRequest, Progress, Started
from ctxcert.v1.policy_pb2 import Level
from ctxcert.v1.run_pb2 import STAGE_CONFIRM, Run
from ctxcert_aggregator.report.text import printable


class Display:
    def __init__(self, request: CertifyRequest) -> None:
        self._request = request
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        # Redrawn rarely, since it shares the processor with what is being timed.
        self._status = self._console.status("Reading the backend and the host", refresh_per_second=2)
        self._run = Run()
        self.samples_taken = 0

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._status.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._status.stop()

    def say(self, text: str) -> None:
        self._console.print(printable(text))

    def show(self, progress: Progress) -> None:
        left = _time_left(measured(progress, "remaining_s"))
        if progress.HasField("started"):
            self._introduce(progress.started)
        elif progress.HasField("run"):
            self._run = progress.run
            line = f"{self._place()}: {_plan(self._run)}{left}"
            self._status.update(Text(line))
            if not self._console.is_terminal:
                self.say(line)
        elif progress.HasField("sample"):
            self.samples_taken += 1
            self._status.update(Text(f"{self._place()}: {_turn(progress.sample)}{left}"))
            if progress.sample.HasField("error"):
                self.say(f"{self._place()}: {progress.sample.error.message}")

    def _introduce(self, started: Started) -> None:
        facts, profile = started.cell.facts, self._request.profile
        version = text_of(facts, "contenox_version")
        self.say(
            f"Measuring {text_of(facts, 'model_name')} on {text_of(facts, 'backend')}"
            f" ({text_of(facts, 'accelerator_model') or 'unknown hardware'}),"
            f" {f'through contenox {version}' if version else 'directly'}: profile {profile.name},"
            f" level {label(Level, self._request.level)}, tiers {' '.join(map(format_tokens, profile.tiers))}."
        )
        for note in started.cell.notes:
            self.say(f"Note: {note}")
        if started.stored_samples:
            self.say(f"Going on from {started.stored_samples} stored samples; --fresh measures everything again.")

    def _place(self) -> str:
        if self._run.short_context:
            return "Short context"
        verb = "Confirming" if self._run.stage == STAGE_CONFIRM else "Screening"
        return f"{verb} {format_tokens(self._run.tier_tokens)}"


def _plan(run: Run) -> str:
    repeated = (pb.TURN_KIND_COLD, pb.TURN_KIND_WARM, pb.TURN_KIND_PROBE)
    return ", ".join(
        f"{step.count} " * (step.kind in repeated) + label(pb.TurnKind, step.kind).replace("_", " ")
        for step in run.steps
    )


def _turn(sample: pb.Sample) -> str:
    ended = "cancelled after" if sample.ending == pb.ENDING_CANCELLED else "took"
    return f"{label(pb.TurnKind, sample.kind).replace('_', ' ')} turn {ended} {format_ms(sample.turn_ms)}"


def _time_left(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds < 90:
        return f" (about {max(10, round(seconds, -1)):.0f} s left)"
    return f" (about {seconds / 60:.0f} min left)" if seconds < 7200 else f" (about {seconds / 3600:.1f} h left)"
