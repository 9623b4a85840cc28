"""The contenox chain that carries a turn: ours, or the operator's own with the stable context put in."""

import copy
import json
from pathlib import Path
from typing import Any

from ctxcert.errors import ConfigError
from ctxcert.facts import digest
from ctxcert.text.files import read_text
from ctxcert_agent.wire.loose_json import dig
from ctxcert_agent.workload.token_counter import PAD, TokenCounter

OUR_CHAIN = Path(__file__).with_name("stable-context-chain.json")
_ANSWERING = "chat_completion"
# A `tools` task acts by itself, whatever the model says. A measurement must not act.
_HARMLESS = (_ANSWERING, "route", "execute_tool_calls", "noop", "raise_error")


class Chain:
    def __init__(self, path: Path | None) -> None:
        self._chain = _read(path or OUR_CHAIN)
        self.digest = digest(json.dumps(self._chain, sort_keys=True))
        if path is None:
            self._answering(self._chain)[0]["system_instruction"] = ""  # its note to the reader

    @property
    def text(self) -> str:
        return "\n".join(task.get("system_instruction", "") for task in self._chain["tasks"])

    async def level(self, ruler: TokenCounter) -> int:
        """Pad the instructions to one length, so that every route fills the tier. Gives that length."""
        tasks = self._answering(self._chain)
        sizes = [await ruler.tokens(_spaced(task.get("system_instruction", ""))) for task in tasks]
        pad_tokens = await ruler.pad_tokens() if len(set(sizes)) > 1 else 1
        for task, size in zip(tasks, sizes, strict=True):
            padding = PAD * int((max(sizes) - size) / pad_tokens)
            task["system_instruction"] = _spaced(task.get("system_instruction", "")) + padding
        return max(sizes)

    def carrying(self, stable: str, model: str, output_tokens: int) -> dict[str, Any]:
        """The nonce stays first, then comes the chain's own instruction, then the code."""
        chain = copy.deepcopy(self._chain)
        nonce, blank, body = stable.partition("\n\n")
        for task in chain["tasks"]:
            if task["handler"] not in ("noop", "raise_error"):
                config = task["execute_config"] = task.get("execute_config") or {}
                for key in ("models", "providers"):
                    config.pop(key, None)
                config |= {"model": model, "provider": "{{var:provider}}", "tools": [], "pass_clients_tools": False}
        for task in self._answering(chain):
            task["system_instruction"] = nonce + blank + task.get("system_instruction", "") + body
            task["execute_config"] |= {"temperature": 0, "max_tokens": output_tokens}
        return chain

    @staticmethod
    def _answering(chain: dict[str, Any]) -> list[dict[str, Any]]:
        return [task for task in chain["tasks"] if task["handler"] == _ANSWERING]


def _spaced(instruction: str) -> str:
    return instruction.strip() + "\n\n" if instruction.strip() else ""


def _read(path: Path) -> dict[str, Any]:
    try:
        chain = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}, line {error.lineno}: this is not valid JSON: {error.msg}") from None
    tasks = dig(chain, "tasks")
    if not isinstance(tasks, list) or not any(dig(task, "handler") == _ANSWERING for task in tasks):
        raise ConfigError(f"{path} is not a chain that answers: it has no task with the handler {_ANSWERING}")
    for number, task in enumerate(tasks, 1):
        if dig(task, "handler") not in _HARMLESS:
            raise ConfigError(
                f"{path}: task {number} has the handler {dig(task, 'handler')!r}, which could act on this host; "
                f"a measured chain may use only {', '.join(_HARMLESS)}"
            )
        if not isinstance(task.get("system_instruction", ""), str) or not isinstance(
            task.get("execute_config") or {}, dict
        ):
            raise ConfigError(
                f"{path}: task {number} needs a text as system_instruction and an object as execute_config"
            )
    return dict(chain)
