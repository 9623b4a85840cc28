"""Reading TOML files as people save them, with errors that name the line and the key."""

import difflib
import re
import tomllib
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from ctxcert.errors import ConfigError
from ctxcert.text.files import read_text

Model = TypeVar("Model", bound=BaseModel)
Location = tuple[str | int, ...]


class Section(BaseModel):
    """A table of a config file. Nothing is coerced: `true` is not 1, and an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


def load_toml(path: Path, model: type[Model]) -> Model:
    text = read_text(path)
    try:
        return model.model_validate(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}{_quote_line(text, str(error))}") from None
    except ValidationError as error:
        problems = [_explain(path, text, model, problem) for problem in error.errors()]
        raise ConfigError("\n".join(problems)) from None


def _quote_line(text: str, message: str) -> str:
    match = re.search(r"at line (\d+)", message)
    return ": " + text.split("\n")[int(match[1]) - 1].strip() if match else ""


def _explain(path: Path, text: str, model: type[BaseModel], problem: ErrorDetails) -> str:
    location = problem["loc"]
    key = ".".join(str(part) for part in location if isinstance(part, str))
    line = _line_of(text, location)
    where = f"{path}, line {line}" if line else str(path)
    if problem["type"] == "extra_forbidden":
        nearest = difflib.get_close_matches(str(location[-1]).lower(), _keys_at(model, location), n=1, cutoff=0)
        return f"{where}: unknown key {key}" + (f"; the nearest is {nearest[0]}" if nearest else "")
    if problem["type"] == "value_error":
        return f"{where}: {key}: {problem['ctx']['error']}"
    if problem["type"] == "missing":
        return f"{where}: {key} is missing"
    if problem["type"] in ("model_type", "dict_type"):
        return f"{where}: {key} should be a table, not {problem['input']!r}"
    return f"{where}: {key} {problem['msg'].removeprefix('Input ')}, not {problem['input']!r}"


def _keys_at(model: Any, location: Location) -> list[str]:
    """The keys allowed in the table that holds `location`."""
    for part in location[:-1]:
        fields = getattr(model, "model_fields", None)
        model = fields[part].annotation if fields else get_args(model)[-1]
        if type(None) in get_args(model):
            model = get_args(model)[0]
    return list(getattr(model, "model_fields", ()))


def _line_of(text: str, location: Location) -> int | None:
    """tomllib keeps no positions, so find the shortest run of lines that already holds the key."""
    lines = text.split("\n")
    start = 1
    for count in range(1, len(lines) + 1):
        try:
            value: Any = tomllib.loads("\n".join(lines[:count]))
        except tomllib.TOMLDecodeError:
            continue  # inside a value that spans lines
        try:
            for part in location:
                value = value[part]
        except (LookupError, TypeError):
            start = count + 1
        else:
            return start
    return None
