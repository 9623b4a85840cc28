"""Chain files for tests."""

import json


def write_chain(path, *tasks):
    path.write_text(json.dumps({"id": "mine", "tasks": tasks}))
    return path


def answering(instruction, **config):
    return {"id": "a", "handler": "chat_completion", "system_instruction": instruction, "execute_config": config}
