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
    """Read and validate a file. Raise ConfigError with one line for each problem."""
    text = read_text(path)
    try:
        return model.model_validate(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}{_quote_line(text, str(error))}") from None
    except ValidationError as error:
        problems = [_explain(path, text, model, problem) for problem in error.errors()]
        raise ConfigError("\n".join(problems)) from None


def _quote_line(text: str, message: str) -> str:
    """Return the line that a parser's message points at, after a colon. Empty if it points at none."""
    match = re.search(r"at line (\d+)", message)
    if not match:
        return ""
    line_number = int(match[1])
    return ": " + text.split("\n")[line_number - 1].strip()


def _explain(path: Path, text: str, model: type[BaseModel], problem: ErrorDetails) -> str:
    """Return one of pydantic's problems in our own words, after its file and line."""
    location = problem["loc"]
    key = ".".join(part for part in location if isinstance(part, str))
    line = _line_of(text, location)
    where = f"{path}, line {line}" if line else str(path)
    if problem["type"] == "extra_forbidden":
        nearest = difflib.get_close_matches(str(location[-1]).lower(), _keys_at(model, location), n=1, cutoff=0)
        if nearest:
            return f"{where}: unknown key {key}; the nearest is {nearest[0]}"
        return f"{where}: unknown key {key}"
    if problem["type"] == "value_error":
        return f"{where}: {key}: {problem['ctx']['error']}"
    if problem["type"] == "missing":
        return f"{where}: {key} is missing"
    if problem["type"] in ("model_type", "dict_type"):
        return f"{where}: {key} should be a table, not {problem['input']!r}"
    return f"{where}: {key} {problem['msg'].removeprefix('Input ')}, not {problem['input']!r}"


def _keys_at(model: type[BaseModel], location: Location) -> list[str]:
    """Return the keys allowed in the table that holds `location`."""
    table: Any = model
    for part in location[:-1]:
        table = _type_inside(table, part)
    return list(getattr(table, "model_fields", ()))


def _type_inside(container: Any, part: str | int) -> Any:
    """Return the type of a model's field, or of the values of a list or a dict, without any `| None`."""
    fields = getattr(container, "model_fields", None)
    inner = fields[part].annotation if fields else get_args(container)[-1]
    if type(None) in get_args(inner):
        return get_args(inner)[0]
    return inner


def _line_of(text: str, location: Location) -> int | None:
    """Return the line on which a key starts.

    tomllib keeps no positions, so this finds the shortest beginning of the file that already holds the key.
    """
    lines = text.split("\n")
    start = 1
    for count in range(1, len(lines) + 1):
        try:
            document = tomllib.loads("\n".join(lines[:count]))
        except tomllib.TOMLDecodeError:
            continue  # inside a value that spans lines
        if _holds(document, location):
            return start
        start = count + 1
    return None


def _holds(document: dict[str, Any], location: Location) -> bool:
    value: Any = document
    try:
        for part in location:
            value = value[part]
    except (LookupError, TypeError):
        return False
    return True
