"""Carrying out a run's steps: which turns to send, in which order, on which stable context."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from ctxcert.messages import label
from ctxcert.text.units import format_ms
from ctxcert.tiers import thought
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.policy_pb2 import Budget
from ctxcert.v1.run_pb2 import Run, Step
from ctxcert_agent.backends.base import Backend
from ctxcert_agent.callers.base import Caller
from ctxcert_agent.failure import Failure
from ctxcert_agent.hardware.readings import Monitor
from ctxcert_agent.worker.turn import Answer, take_turn
from ctxcert_agent.workload import probes
from ctxcert_agent.workload.prompts import Document, Prompts, Text, new_nonce
from ctxcert_agent.workload.token_counter import stable_context

_BUSY_LIMIT_MS = 10_000


async def wait_until_idle(backend: Backend, limit_ms: float) -> None:
    deadline = time.monotonic() + limit_ms / 1000
    while await backend.is_busy():
        if time.monotonic() > deadline:
            raise Failure(pb.ERROR_KIND_BUSY, f"{backend.name} stayed busy for {format_ms(limit_ms)}; try later")
        await asyncio.sleep(0.1)


def busy_limit_ms(run: Run) -> float:
    return min(_BUSY_LIMIT_MS, run.untimed_limit_ms)


class Steps:
    def __init__(
        self,
        run: Run,
        backend: Backend,
        callers: list[Caller],
        prompts: Prompts,
        monitor: Monitor,
        emit: Callable[[pb.Sample], None],
    ) -> None:
        self._run = run
        self._backend = backend
        self._callers = callers
        self._prompts = prompts
        self._monitor = monitor
        self._emit = emit
        self._caller = callers[0]
        self._nonce = run.nonce or new_nonce()
        self._nonce_is_fresh = not run.nonce
        self._body: Text | None = None  # of the open caller's stable context
        self._suffix: Text | None = None  # of the last cold or warm turn

    async def take(self, step: Step) -> None:
        handlers: dict[int, Callable[[Step], Awaitable[None]]] = {
            pb.TURN_KIND_LOAD: self._load,
            pb.TURN_KIND_COLD: self._cold,
            pb.TURN_KIND_WARM: self._warm,
            pb.TURN_KIND_NEW_SESSION: self._new_session,
            pb.TURN_KIND_HISTORY: self._history,
            pb.TURN_KIND_PROBE: self._probe,
            pb.TURN_KIND_EDIT: self._edit,
        }
        if step.kind not in handlers:
            raise Failure(pb.ERROR_KIND_SETUP, f"this agent knows no turn kind {step.kind}; upgrade it")
        await handlers[step.kind](step)

    async def _load(self, step: Step) -> None:
        await self._open(Text("", 0))
        sample = pb.Sample(kind=pb.TURN_KIND_LOAD, load_ms=self._backend.load_ms)
        limit_ms = min(self._backend.load_limit_ms, self._run.untimed_limit_ms)
        await self._untimed(sample, self._prompts.priming, limit_ms)
        self._renew_nonce()

    async def _cold(self, step: Step) -> None:
        for _ in range(step.count):
            self._renew_nonce()
            await self._open(self._prompts.timed)
            self._suffix = self._prompts.suffix()
            sample = pb.Sample(kind=pb.TURN_KIND_COLD)
            await self._timed(sample, self._suffix, self._run.cold_cutoff)
            if sample.ending == pb.ENDING_CANCELLED:
                self._renew_nonce()  # so that the priming turn shows what a whole prefill costs

    async def _warm(self, step: Step) -> None:
        for _ in range(step.count):
            await self._prime(self._prompts.timed)
            self._suffix = self._prompts.suffix()
            await self._timed(pb.Sample(kind=pb.TURN_KIND_WARM), self._suffix, self._run.warm_cutoff)

    async def _new_session(self, step: Step) -> None:
        await self._prime(self._prompts.timed)
        for caller in self._callers:
            await self._open(self._prompts.timed, caller)
            await self._untimed(pb.Sample(kind=pb.TURN_KIND_NEW_SESSION), self._suffix or self._prompts.suffix())
        await self._close()

    async def _history(self, step: Step) -> None:
        prompts, turns = self._prompts, self._run.workload.history_turns
        for _ in range(step.count):
            await self._prime(prompts.history)
            past = asked = 0  # tokens of the conversation so far, and the part of them that is not answers
            for position in range(1, turns + 1):
                # Answers may be shorter than planned, so the last suffix takes up what is left of the tier.
                left = prompts.prompt_tokens - prompts.frame_tokens - prompts.history.tokens - past
                suffix = prompts.suffix(left if position == turns else 0)
                sample = pb.Sample(kind=pb.TURN_KIND_HISTORY, history_turn=position)
                answer = (await self._timed(sample, suffix, self._run.warm_cutoff, past)).tokens
                if sample.ending == pb.ENDING_CANCELLED:
                    break
                if position > 1 and thought(sample) and sample.prompt_tokens:
                    # Templates differ in whether they keep past reasoning, so go by what this one did.
                    past += sample.prompt_tokens - sample.sent_tokens
                    answer = max(0, past - asked) // (position - 1)
                asked += suffix.tokens + prompts.turn_frame_tokens
                past += suffix.tokens + prompts.turn_frame_tokens + answer

    async def _probe(self, step: Step) -> None:
        document = self._prompts.documents[step.document]
        asks = [(fact, kind) for fact in document.facts for kind in step.probe_kinds]
        for fact, kind in asks[: step.count]:
            probe = pb.Probe(kind=kind, document=step.document, depth=fact.depth, expected=fact.value)
            await self._ask(pb.TURN_KIND_PROBE, document, document.body, fact, probe)

    async def _edit(self, step: Step) -> None:
        """An edit shows something only on a fact that the model could read before it."""
        document = self._prompts.documents[step.document]
        for fact in list(reversed(document.facts))[: step.count]:
            probe = pb.Probe(kind=pb.PROBE_KIND_LOOKUP, document=step.document, depth=fact.depth)
            probe.expected = fact.value
            if await self._ask(pb.TURN_KIND_EDIT, document, document.body, fact, probe) != fact.value:
                continue
            probe.expected, probe.replaced = fact.edited_value, fact.value
            edited = Text(fact.edit(document.body.text), document.body.tokens)
            if await self._ask(pb.TURN_KIND_EDIT, document, edited, fact, probe) in (
                fact.value,
                fact.edited_value,
            ):
                return

    async def _ask(
        self,
        kind: pb.TurnKind.ValueType,
        document: Document,
        body: Text,
        fact: probes.Planted,
        probe: pb.Probe,
    ) -> int | None:
        if body != self._body:
            await self._open(body)
        question = Text(fact.question(probe.kind), document.question_tokens)
        sample = await self._untimed(pb.Sample(kind=kind, probe=probe), question)
        return sample.probe.answered or None

    async def _prime(self, body: Text) -> None:
        """Make sure that the long-lived caller has sent this stable context."""
        if body != self._body:
            await self._open(body)
            await self._untimed(pb.Sample(kind=pb.TURN_KIND_PRIME), self._prompts.priming)

    def _renew_nonce(self) -> None:
        self._nonce, self._nonce_is_fresh = new_nonce(), True

    async def _open(self, body: Text, caller: Caller | None = None) -> None:
        await self._close()
        self._caller = caller or self._callers[0]
        await self._caller.open(stable_context(self._nonce, body.text), self._run.workload.output_tokens)
        self._body = body

    async def _close(self) -> None:
        await self._caller.close()
        self._body = None

    async def _untimed(self, sample: pb.Sample, text: Text, limit_ms: float | None = None) -> pb.Sample:
        limit_ms = limit_ms or self._run.untimed_limit_ms
        await self._turn(sample, text, Budget(first_output_ms=limit_ms, turn_ms=limit_ms))
        if sample.ending == pb.ENDING_CANCELLED:
            what = label(pb.TurnKind, sample.kind)
            raise Failure(pb.ERROR_KIND_TIMEOUT, f"a {what} turn got no answer within {format_ms(limit_ms)}")
        return sample

    async def _timed(self, sample: pb.Sample, text: Text, cutoff: Budget, past_tokens: int = 0) -> Answer:
        answer = await self._turn(sample, text, cutoff, past_tokens)
        if sample.ending == pb.ENDING_CANCELLED:
            await self._close()
            await wait_until_idle(self._backend, self._run.untimed_limit_ms)  # it stops only between batches
        return answer

    async def _turn(self, sample: pb.Sample, text: Text, cutoff: Budget, past_tokens: int = 0) -> Answer:
        assert self._body
        prompts, run = self._prompts, self._run
        sample.MergeFrom(
            pb.Sample(
                tier_tokens=run.tier_tokens,
                short_context=run.short_context,
                caller=self._caller.kind,
                nonce=self._nonce,
                fresh_nonce=self._nonce_is_fresh,
                stable_tokens=prompts.added_tokens + self._body.tokens,
                sent_tokens=prompts.frame_tokens + self._body.tokens + past_tokens + text.tokens,
                new_tokens=text.tokens,
                template_tokens=prompts.template_tokens,
                output_cap_tokens=run.workload.output_tokens,
                tokens_estimated=prompts.estimated,
            )
        )
        self._nonce_is_fresh = False
        if not past_tokens:
            await self._caller.forget()
        await wait_until_idle(self._backend, busy_limit_ms(run))
        answer = await take_turn(self._caller, self._backend, self._monitor, sample, text.text, cutoff)
        if sample.HasField("probe") and (number := probes.number_in(answer.text)):
            sample.probe.answered = number
        self._emit(sample)
        if sample.ending == pb.ENDING_ERROR:
            raise Failure(sample.error.kind, sample.error.message)
        return answer
