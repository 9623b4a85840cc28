"""The contenox chain that carries a turn."""

import json
from typing import Any

from ctxcert.facts import digest


def chain_for(stable: str, model: str, output_tokens: int) -> dict[str, Any]:
    return {
        "id": "ctxcert",
        "tasks": [
            {
                "id": "answer",
                "handler": "chat_completion",
                "system_instruction": stable,  # the stable-context channel
                "execute_config": {
                    "model": model,
                    "provider": "{{var:provider}}",
                    "temperature": 0,
                    "max_tokens": output_tokens,
                    "shift": False,  # true drops input without a word, even the question
                    "tools": [],
                    "retry_policy": {"max_attempts": 1},
                },
                "transition": {"branches": [{"operator": "default", "when": "", "goto": "end"}]},
            }
        ],
    }


def chain_digest() -> str:
    return digest(json.dumps(chain_for("", "", 0), sort_keys=True))
