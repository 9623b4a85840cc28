"""The gate `quality`, for the long answers of timed turns: they make sense, fit their question and do not loop.

A sound model gives a bad answer now and then, and a small one more often. So a fault fails a tier only when it is
more frequent than such a model would explain. Each kind of turn is also counted alone, so that many sound warm turns
cannot hide a fault of the few cold or history turns.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from ctxcert.tiers import thought
from ctxcert.v1.sample_pb2 import Sample
from ctxcert_aggregator.judge.evidence import FAIL, INCONCLUSIVE
from ctxcert_aggregator.judge.figures.tally import need_more, tally_of
from ctxcert_aggregator.judge.tier import Finding, Need, Tier
from ctxcert_aggregator.judge.turn_kinds import (
    BESIDE_COLD,
    COLD,
    HISTORY,
    NEW_SESSION,
    SMALL,
    TIMED,
    WARM,
    WARM_AFTER_COLD,
    WARM_BEFORE_COLD,
    Kind,
)
from ctxcert_aggregator.policy.profiles import checks_quality

# The chance that a sound model gives so many bad answers: under the first a tier fails, and under the second it gets
# more turns, until it has had `_ENOUGH_ANSWERS` of that kind.
_FAILING_CHANCE = 0.0005
_DOUBTFUL_CHANCE = 0.11
_ENOUGH_ANSWERS = 20

_LEAST_FAMILIAR_SHARE = 0.1
_LEAST_WORDS_PER_TOKEN = 0.1
_TOKENS_TO_NAME_A_FUNCTION = 100  # a shorter answer may be all preamble
_LOOP_TOKENS = 32  # or half of a shorter answer
_LEAST_LOOP_TOKENS = 12
_PHRASE_TOKENS = 8

_DEPTH_ADVICE = "try a higher KV precision, a newer backend or a model trained for longer contexts"
_CACHE_ADVICE = (
    "answers without a cache hit were good, so the backend's prompt cache is at fault; upgrade the backend or "
    "change how it caches"
)


def _is_rubbish(turn: Sample) -> bool:
    answer = turn.answer
    if answer.own_names or answer.other_names:
        return False
    has_words = answer.words > _LEAST_WORDS_PER_TOKEN * answer.tokens
    return not has_words or answer.familiar_words < _LEAST_FAMILIAR_SHARE * answer.words


def _loops(turn: Sample) -> bool:
    answer = turn.answer
    return answer.loop_tokens >= max(_LEAST_LOOP_TOKENS, min(_LOOP_TOKENS, answer.tokens / 2))


def _loops_on_a_phrase(turn: Sample) -> bool:
    return _loops(turn) and turn.answer.loop_tokens <= _PHRASE_TOKENS * turn.answer.loop_repeats


def _answers_another_turn(turn: Sample) -> bool:
    return turn.answer.other_names > 0 and not turn.answer.own_names and _has_one_question(turn)


def _has_one_question(turn: Sample) -> bool:
    """Return False in the middle of an agent's request, where the model may speak of any file that it has read."""
    return not (turn.agent.is_tool_step and turn.history_turn)


def _ignores_the_question(turn: Sample) -> bool:
    if thought(turn):
        return False  # little of the output may have been left for the answer
    return turn.answer.tokens >= _TOKENS_TO_NAME_A_FUNCTION and not turn.answer.own_names and _has_one_question(turn)


@dataclass(frozen=True, kw_only=True)
class Fault:
    """One way in which an answer can be bad."""

    shows_in: Callable[[Sample], bool]
    words: str  # what such answers did
    sound_share: float  # of a sound small model's answers, at most
    advice: str
    # Other than the timed ones. A small turn's answer is very short, and a new session repeats a warm turn's answer.
    other_kinds: tuple[Kind, ...] = ()


# The shares were chosen after seeing greedy answers of SmolLM2-135M-Instruct at Q8_0, made by a NumPy forward pass.
# None of 96 answers of 32 tokens had a fault. Of 28 answers of 183 tokens at 1k, one looped on a phrase and four on a
# sentence. tests/recordings/answers keeps 40 of them. Longer answers and larger tiers were not measured.
# The more exact description comes first.
FAULTS = (
    Fault(
        shows_in=_loops_on_a_phrase,
        words="fell into a loop on a word or a phrase",
        sound_share=0.08,
        advice=_DEPTH_ADVICE,
        other_kinds=(SMALL,),
    ),
    Fault(
        shows_in=_is_rubbish,
        words="were empty or nonsense",
        sound_share=0.002,
        advice=_DEPTH_ADVICE,
        other_kinds=(NEW_SESSION,),
    ),
    Fault(
        shows_in=_loops,
        words="fell into a loop on a sentence",
        sound_share=0.4,
        advice=_DEPTH_ADVICE,
    ),
    Fault(
        shows_in=_answers_another_turn,
        words="were about the question of an earlier turn",
        sound_share=0.05,
        advice="look for a stale prompt cache, or a proxy that stores answers",
        other_kinds=(SMALL,),
    ),
    Fault(
        shows_in=_ignores_the_question,
        words="named none of the functions that they were to explain",
        sound_share=0.1,
        advice="check the chat template, and look for input that is being cut",
    ),
)


@dataclass(frozen=True)
class _Count:
    """How many of some answers have one fault."""

    fault: Fault
    kind: Kind | None  # None for all timed turns together
    answers: int
    bad: int

    @cached_property
    def chance(self) -> float:
        """The chance that a sound model gives this many bad answers or more."""
        share = self.fault.sound_share
        chance = 1.0
        log_exactly = self.answers * math.log1p(-share)  # as a logarithm, since it can be too small for a float
        for bad in range(self.bad):
            chance -= math.exp(log_exactly)
            log_exactly += math.log(share / (1 - share) * (self.answers - bad) / (bad + 1))
        return chance

    def figures(self) -> str:
        return f"{self.bad} of {self.answers} {_NAMES[self.kind]} {self.fault.words}"


_NAMES = {
    None: "long answers",
    COLD: "answers to cold turns",
    WARM: "answers to warm turns",
    HISTORY: "answers to the later turns of a conversation",
    WARM_BEFORE_COLD: "answers during which another user's cold turn came",
    WARM_AFTER_COLD: "answers that came after another user's cold turn",
    NEW_SESSION: "answers in a new session",
    SMALL: "answers to small turns",
}


def check(tier: Tier) -> Finding | None:
    """Return nothing unless answers are bad. That is also so for a 0.2.0 agent, which does not look at them."""
    if not checks_quality(tier.profile):
        return None
    counts = tier.remembered("bad answers", lambda: _count_faults(tier))
    if failing := [count for count in counts if count.chance < _FAILING_CHANCE]:
        fault = failing[0].fault
        clearest = min((count for count in failing if count.fault is fault), key=lambda count: count.chance)
        return Finding(FAIL, f"{clearest.figures()}; {_advice(tier, fault)}.")
    for count in counts:
        if count.chance < _DOUBTFUL_CHANCE and (need := _more_turns(tier, count)):
            return Finding(INCONCLUSIVE, f"{count.figures()}, which is too few to judge.", need)
    return None


def _count_faults(tier: Tier) -> list[_Count]:
    """Return the count of each fault that was seen, for each kind of turn and for all together."""
    counts = []
    by_kind = {kind: _answers(tier, kind) for kind in _NAMES}
    for fault in FAULTS:
        for kind in (None, *TIMED, *fault.other_kinds):
            answers = by_kind[kind]
            if bad := sum(map(fault.shows_in, answers)):
                counts.append(_Count(fault, kind, len(answers), bad))
    return counts


def _answers(tier: Tier, kind: Kind | None) -> list[Sample]:
    """Return the turns of a kind whose answers were looked at. A conversation's first turn is like a warm one."""
    if kind is None:
        samples = tier.samples(*TIMED)
    elif kind == SMALL:
        samples = tier.remembered_for_all("small turns", lambda: _small_turns(tier))
    else:
        samples = [sample for sample in tier.samples(kind) if kind != HISTORY or sample.history_turn > 1]
    return [sample for sample in samples if sample.HasField("answer")]


def _small_turns(tier: Tier) -> list[Sample]:
    return [sample for sample in tier.evidence.short_context if sample.kind == SMALL]


def _more_turns(tier: Tier, count: _Count) -> Need | None:
    """Return the turns that would settle a doubt, or None if there have been enough."""
    if count.kind is None or count.kind not in TIMED:
        return None
    taken = max(count.answers, tally_of(tier, count.kind).count)
    if taken >= _ENOUGH_ANSWERS or TIMED[count.kind].climb not in tier.strictness:
        return None
    if count.kind in (COLD, *BESIDE_COLD) and count.bad < count.answers:
        return None  # cold turns take too long to chase a fault that comes and goes
    return need_more(tier, count.kind, 1)


def _advice(tier: Tier, fault: Fault) -> str:
    """Return what to try. The cache is blamed if most warm turns have the fault, and no cold turn has."""
    cold = _answers(tier, COLD)
    warm = _answers(tier, WARM)
    if cold and not any(map(fault.shows_in, cold)) and 2 * sum(map(fault.shows_in, warm)) > len(warm):
        return _CACHE_ADVICE
    if fault.advice == _DEPTH_ADVICE and tier.tokens == tier.profile.tiers[0]:
        return f"check the model's conversion and chat template, or {_DEPTH_ADVICE}"  # no tier has shown it sound
    return fault.advice
