"""The contenox chain that carries a turn: ours, or the operator's own with the stable context put in."""

import copy
import json
from pathlib import Path
from typing import Any

from ctxcert import limits
from ctxcert.errors import ConfigError
from ctxcert.facts import digest
from ctxcert.text.files import read_text
from ctxcert.text.nesting import TooComplex, parse_json
from ctxcert_agent.backends.base import Think
from ctxcert_agent.wire.loose_json import dig, list_at
from ctxcert_agent.workload.token_counter import PAD, TokenCounter, pad_tokens

OUR_CHAIN = Path(__file__).with_name("stable-context-chain.json")
_ANSWERING = "chat_completion"
# A `tools` task acts by itself, whatever the model says. A measurement must not act.
_HARMLESS = (_ANSWERING, "route", "execute_tool_calls", "noop", "raise_error")
_WITHOUT_CONFIG = ("noop", "raise_error")  # these reach no model and no tool


class Chain:
    """A chain that is safe to measure. With no path it is ours. Raises ConfigError for one that is not safe."""

    def __init__(self, path: Path | None) -> None:
        self._chain = read_chain(path or OUR_CHAIN)
        self.digest = digest(json.dumps(self._chain, sort_keys=True))
        if path is None:
            [task] = _answering_tasks(self._chain)
            task["system_instruction"] = ""  # the file has only a note to its reader there

    @property
    def instructions(self) -> str:
        """Return the system instructions of all tasks. They are the operator's text, and stay on the host."""
        return "\n".join(_instruction_of(task) for task in self._chain["tasks"])

    async def pad_instructions(self, counter: TokenCounter) -> int:
        """Pad the answering tasks' instructions to one size, so that every route fills the tier. Return that size."""
        tasks = _answering_tasks(self._chain)
        instructions = [_with_blank_line(_instruction_of(task)) for task in tasks]
        sizes = [await counter.tokens(instruction) for instruction in instructions]
        largest = max(sizes)
        line_tokens = await pad_tokens(counter) if min(sizes) < largest else 1
        for task, instruction, size in zip(tasks, instructions, sizes, strict=True):
            pad_lines = int((largest - size) / line_tokens)
            task["system_instruction"] = instruction + PAD * pad_lines
        return largest

    def with_stable_context(self, stable: str, model: str, output_tokens: int, think: Think) -> dict[str, Any]:
        """Return the chain to run: it uses only the measured model, has no tools, and holds the stable context.

        The nonce stays first, then comes the chain's own instruction, then the code. `think` is the run's, like the
        output cap, and so is no part of the digest.
        """
        chain = copy.deepcopy(self._chain)
        for task in chain["tasks"]:
            if task["handler"] not in _WITHOUT_CONFIG:
                task["execute_config"] = _confined(task.get("execute_config") or {}, model) | {"think": think.value}
        nonce_line, blank_line, body = stable.partition("\n\n")
        for task in _answering_tasks(chain):
            task["system_instruction"] = nonce_line + blank_line + _instruction_of(task) + body
            task["execute_config"] |= {"temperature": 0, "max_tokens": output_tokens}
        return chain


def _answering_tasks(chain: dict[str, Any]) -> list[dict[str, Any]]:
    return [task for task in chain["tasks"] if task["handler"] == _ANSWERING]


def _instruction_of(task: dict[str, Any]) -> str:
    instruction: str = task.get("system_instruction", "")
    return instruction


def _with_blank_line(instruction: str) -> str:
    """Return the instruction followed by exactly one blank line, or nothing if it is empty."""
    instruction = instruction.strip()
    return f"{instruction}\n\n" if instruction else ""


def _confined(config: dict[str, Any], model: str) -> dict[str, Any]:
    """Return a task's config with this one model, and with no tools."""
    return on_model(config, model) | {"tools": [], "pass_clients_tools": False}


def on_model(config: dict[str, Any], model: str) -> dict[str, Any]:
    """Return a task's config with this one model."""
    kept = {key: value for key, value in config.items() if key not in ("models", "providers")}
    return kept | {"model": model, "provider": "{{var:provider}}"}


def read_chain(path: Path) -> dict[str, Any]:
    """Return the chain in a file. Raises ConfigError if it is none, or if one of its tasks acts by itself."""
    try:
        chain = parse_json(read_text(path, limits.CHAIN_FILE_BYTES))
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}, line {error.lineno}: this is not valid JSON: {error.msg}") from None
    except TooComplex as error:
        raise ConfigError(f"{path} {error}") from None
    except ValueError as error:  # a number with thousands of digits
        raise ConfigError(f"{path} is not valid JSON: {error}") from None
    _check_keys(chain, str(path))
    tasks = list_at(chain, "tasks")
    if not any(dig(task, "handler") == _ANSWERING for task in tasks):
        raise ConfigError(f"{path} is not a chain that answers: it has no task with the handler {_ANSWERING}")
    for number, task in enumerate(tasks, 1):
        _check_task(task, f"{path}: task {number}")
    return dict(chain)


def _check_keys(fields: Any, name: str) -> None:
    """Raise ConfigError for keys that differ only in case. contenox takes the last, which we would not check."""
    if isinstance(fields, dict) and len({key.casefold() for key in fields}) < len(fields):
        raise ConfigError(f"{name} has a key twice, in upper and in lower case; remove one")


def _check_task(task: Any, name: str) -> None:
    """Raise ConfigError if the task could act on this host, or has fields of the wrong type."""
    _check_keys(task, name)
    handler = dig(task, "handler")
    if handler not in _HARMLESS:
        raise ConfigError(
            f"{name} has the handler {handler!r}, which could act on this host; "
            f"a measured chain may use only {', '.join(_HARMLESS)}"
        )
    instruction = task.get("system_instruction", "")
    config = task.get("execute_config") or {}
    if not isinstance(instruction, str) or not isinstance(config, dict):
        raise ConfigError(f"{name} needs a text as system_instruction and an object as execute_config")
