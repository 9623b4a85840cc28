"""Records in the places where users keep them."""

from pathlib import Path

from ctxcert.messages import to_json


def saved(name, made):
    Path(name).write_text(to_json(made))
    return name
