"""Finding out whether an answer without any tag is reasoning that the chat template opened.

Such a template ends in <think>. Unless the server separates the reasoning, a thought that the output cap cuts off
then looks like an ordinary answer.
"""

import asyncio
import contextlib

from ctxcert.v1 import sample_pb2 as pb
from ctxcert_agent.backends.base import Backend
from ctxcert_agent.failure import Failure
from ctxcert_agent.wire.filler import from_first_content, model_outputs
from ctxcert_agent.wire.reply import Message, Output, Reply, closes_unopened_thought, with_thinking_marked
from ctxcert_agent.workload.prompts import PRIMING

# The other kinds ask the model to explain code, and the operator's code may hold the tags.
_SHORT_ANSWER_KINDS = (pb.TURN_KIND_LOAD, pb.TURN_KIND_PRIME, pb.TURN_KIND_PROBE, pb.TURN_KIND_EDIT)
_TRIAL_MESSAGES = (Message(role="user", content=PRIMING),)
_TRIAL_CAPS_TOKENS = (2048, 384)  # the second is for a server that refuses the first because its window is small


async def is_unmarked_thought(reply: Reply, kind: pb.TurnKind.ValueType, backend: Backend, limit_ms: float) -> bool:
    """Return whether a finished reply is all reasoning, though neither the server nor a tag says so.

    It may send requests of its own, each of which may take `limit_ms`.
    """
    signs = backend.reasoning_signs
    outputs = model_outputs(reply)
    if any(output.thinking for output in outputs):
        signs.separated_by_server = True
    if kind in _SHORT_ANSWER_KINDS and closes_unopened_thought(outputs):
        signs.shown_by_turn = True

    is_marked = any(output.thinking for output in with_thinking_marked(outputs))
    if not outputs or is_marked or signs.separated_by_server:
        return False
    if reply.figures.ending != pb.ENDING_LENGTH:
        # A server's parser may have removed an empty thought, so the template alone proves nothing here.
        return signs.shown_by_turn and await _template_opens(backend) is not False

    template_opens = await _template_opens(backend)
    if template_opens is not None:
        return template_opens
    if signs.shown_by_turn:
        return True
    # A trial may empty the backend's cache, which only a probe can afford. It also needs a slot of its own.
    if signs.shown_by_trial is None and kind == pb.TURN_KIND_PROBE and not backend.has_one_slot:
        signs.shown_by_trial = await _trial_closes_a_thought(backend, limit_ms)
    return bool(signs.shown_by_trial)


async def _template_opens(backend: Backend) -> bool | None:
    """Return what the backend says about its template. Once it has answered, it is not asked again."""
    signs = backend.reasoning_signs
    if not signs.template_was_read:
        with contextlib.suppress(Failure):
            signs.template_opens = await backend.template_opens_reasoning()
            signs.template_was_read = True
    return signs.template_opens


async def _trial_closes_a_thought(backend: Backend, limit_ms: float) -> bool:
    """Send a tiny prompt with room to finish a thought, and return whether the model closes one it did not open."""
    outputs: list[Output] = []
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(limit_ms / 1000):
            for cap_tokens in _TRIAL_CAPS_TOKENS:
                await backend.raw_turn(_TRIAL_MESSAGES, cap_tokens, outputs.append)
                if outputs:
                    break
    return closes_unopened_thought(from_first_content(outputs))
