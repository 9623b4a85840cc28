"""Telling the model's output from the filler that a proxy or server sends first, to keep its client waiting."""

import itertools
import re
import unicodedata
from dataclasses import replace

from ctxcert_agent.wire.reply import Output, Reply

# llama-swap streams a banner between two rules while it loads: https://github.com/mostlygeek/llama-swap/pull/371
_LOADING_BANNER = re.compile(r"\s*━+\s*llama-swap [^━]*━*")
_DOTS = ".…·•"
_INVISIBLE_CATEGORIES = ("Cc", "Cf", "Mn")  # controls, zero-width characters and variation selectors
_RULES_AND_SPINNERS = re.compile("[\u2500-\u25ff\u2800-\u28ff]")  # lines, blocks, shapes and braille
# An answer opens with no more blank tokens than this. The limit keeps filler from being taken for tokens.
_MOST_BLANK_TOKENS = 4


def from_first_content(outputs: list[Output]) -> list[Output]:
    """Return the outputs from the first that has something to read. There are none while only filler has come."""
    return list(itertools.dropwhile(_is_blank, _without_banner(outputs)))


class ContentWatch:
    """Tells when an answer's first content has come, at a cost that does not grow with the filler before it."""

    def __init__(self) -> None:
        self._filler: list[Output] = []

    def sees_content(self, output: Output) -> bool:
        """Take the next output, and return whether `from_first_content` would now give any."""
        self._filler.append(output)
        if _is_blank(output):
            return False
        if from_first_content(self._filler):
            return True
        if "━" not in output.text:  # words that are no content lie inside an open banner, so only its opening matters
            self._filler = [replace(output, text="━ llama-swap ")]
        return False


def model_outputs(reply: Reply) -> list[Output]:
    """Return a reply's outputs without the filler before them.

    A finished answer that is all dots or blanks is the model's own, as far as the backend counted tokens for it.
    """
    outputs = from_first_content(reply.outputs)
    if outputs or not reply.figures.ending:
        return outputs
    blanks = _without_banner(reply.outputs)
    tokens = reply.figures.completion_tokens or len(blanks)
    return blanks[-tokens:]


def blank_tokens(reply: Reply) -> int:
    """Return how many of the backend's tokens came before `model_outputs`, such as an answer's opening newline."""
    kept_pieces = len(model_outputs(reply))
    blank_pieces = len(_without_banner(reply.outputs)) - kept_pieces
    spare_tokens = max(0, reply.figures.completion_tokens - kept_pieces)
    return min(blank_pieces, spare_tokens, _MOST_BLANK_TOKENS)


def _without_banner(outputs: list[Output]) -> list[Output]:
    banner = _LOADING_BANNER.match("".join(output.text for output in outputs))
    if not banner:
        return outputs
    banner_chars_left = banner.end()
    rest = []
    for output in outputs:
        if text := output.text[banner_chars_left:]:
            rest.append(replace(output, text=text))
        banner_chars_left = max(0, banner_chars_left - len(output.text))
    return rest


def _is_blank(output: Output) -> bool:
    return all(_is_filler(character) for character in output.text)


def _is_filler(character: str) -> bool:
    if character.isspace() or character in _DOTS or _RULES_AND_SPINNERS.match(character):
        return True
    return unicodedata.category(character) in _INVISIBLE_CATEGORIES
