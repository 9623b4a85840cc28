"""One exchange with a backend, in the same terms whichever protocol carried it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, TypedDict

from ctxcert.v1.sample_pb2 import Sample
from ctxcert_agent.failure import Failure


class Message(TypedDict):
    role: Literal["system", "user", "assistant"]
    content: str


@dataclass(frozen=True)
class Output:
    """A piece of text as it arrived. Frames without text are never outputs."""

    at: float  # time.monotonic()
    text: str
    thinking: bool = False


OnOutput = Callable[[Output], None]


@dataclass
class Reply:
    sent_at: float
    request: str = ""  # the prompt as the wire carried it, to tell this turn from a chain's other calls
    outputs: list[Output] = field(default_factory=list)
    figures: Sample = field(default_factory=Sample)  # the ending, counts and times that the backend gave
    failure: Failure | None = None

    def report(self, **figures: object) -> None:
        """Keep the figures that are real numbers. Servers send null, and sometimes worse."""
        for name, value in figures.items():
            if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 2**32:
                setattr(self.figures, name, int(value) if name.endswith("_tokens") else value)


def with_thinking_marked(outputs: list[Output]) -> list[Output]:
    """Some servers leave the reasoning in the text, between <think> tags."""
    text = "".join(output.text for output in outputs)
    if not text.lstrip().startswith("<think>") and "</think>" not in text:  # the template may have opened it
        return outputs
    closed = re.search(r"</think>\s*", text)
    left, marked = closed.end() if closed else len(text), []
    for output in outputs:
        thought, answer = output.text[:left], output.text[left:]
        marked += [Output(output.at, part, thinking) for part, thinking in ((thought, True), (answer, False)) if part]
        left -= len(thought)
    return marked


def answer_of(outputs: list[Output]) -> str:
    return "".join(output.text for output in outputs if not output.thinking)


def ms_per_token(outputs: list[Output], tokens: int) -> float | None:
    """The time from the first piece to the last, over the tokens that came after the first piece.

    Pieces are not tokens. When there are fewer pieces, the first one's share of the text says how many
    tokens it held, so a server that holds its output back does not look fast.
    """
    if len(outputs) < 2 or outputs[-1].at == outputs[0].at:
        return None
    later = [output for output in outputs if output.at > outputs[0].at]
    share = 1 - sum(len(output.text) for output in later) / sum(len(output.text) for output in outputs)
    in_first = max(1, min(round(tokens * share), tokens - len(later)))
    if tokens <= in_first:
        return None
    return (outputs[-1].at - outputs[0].at) * 1000 / (tokens - in_first)
