"""Reading TOML files as people save them, with errors that name the line and the key."""

import difflib
import re
import tomllib
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from ctxcert import limits
from ctxcert.errors import ConfigError
from ctxcert.text.files import read_text
from ctxcert.text.nesting import TooComplex, check_nesting, too_deep
from ctxcert.text.toml_lines import Location, lines_of_keys

Model = TypeVar("Model", bound=BaseModel)
_LONGEST_QUOTE_CHARS = 200
# tomllib takes time and memory by the square of a dotted key's length, so a long one is looked for before parsing.
_KEY_PART = r"""\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DEEP_KEY = re.compile(f"(?:{_KEY_PART}){{{limits.NESTING_LEVELS}}}")


class Section(BaseModel):
    """A table of a config file. Nothing is coerced: `true` is not 1, and an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


def load_toml(path: Path, model: type[Model]) -> Model:
    """Read and validate a file. Raise ConfigError with one line for each problem."""
    text = read_text(path)
    try:
        return model.model_validate(parse_toml(text))
    except TooComplex as error:
        raise ConfigError(f"{path} {error}") from None
    except ValidationError as error:
        raise ConfigError(_explain_all(path, text, model, error.errors(include_url=False))) from None
    except ValueError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}{_quote_line(text, str(error))}") from None


def parse_toml(text: str) -> dict[str, Any]:
    """Return the tables in a TOML text. Raises TooComplex past the limit, and ValueError if the text is not TOML."""
    if _DEEP_KEY.search(text):
        raise too_deep()
    try:
        document = tomllib.loads(text)
    except RecursionError:
        raise too_deep() from None
    check_nesting(document)
    return document


def _shortened(quote: str) -> str:
    if len(quote) > _LONGEST_QUOTE_CHARS:
        return quote[:_LONGEST_QUOTE_CHARS] + "..."
    return quote


def _quote_line(text: str, message: str) -> str:
    """Return the line that a parser's message points at, after a colon. Empty if it points at none."""
    match = re.search(r"at line (\d+)", message)
    if not match:
        return ""
    line_number = int(match[1])
    return ": " + _shortened(text.split("\n")[line_number - 1].strip())


def _explain_all(path: Path, text: str, model: type[BaseModel], problems: list[ErrorDetails]) -> str:
    lines = lines_of_keys(text)
    shown = problems[: limits.PROBLEMS_SHOWN]
    sentences = [_explain(path, lines.get(problem["loc"]), model, problem) for problem in shown]
    if len(problems) > len(shown):
        sentences.append(f"and {len(problems) - len(shown):,} more")
    return "\n".join(sentences)


def _explain(path: Path, line: int | None, model: type[BaseModel], problem: ErrorDetails) -> str:
    """Return one of pydantic's problems in our own words, after its file and line."""
    location = problem["loc"]
    key = _shortened(".".join(part for part in location if isinstance(part, str)))
    where = f"{path}, line {line}" if line else str(path)
    if problem["type"] == "extra_forbidden":
        unknown = _shortened(str(location[-1]).lower())
        nearest = difflib.get_close_matches(unknown, _keys_at(model, location), n=1, cutoff=0)
        if nearest:
            return f"{where}: unknown key {key}; the nearest is {nearest[0]}"
        return f"{where}: unknown key {key}"
    if problem["type"] == "value_error":
        return f"{where}: {key}: {problem['ctx']['error']}"
    if problem["type"] == "missing":
        return f"{where}: {key} is missing"
    if problem["type"] == "too_long":
        return f"{where}: {key} has more than {problem['ctx']['max_length']:,} entries"
    given = _shortened(repr(problem["input"]))
    if problem["type"] in ("model_type", "dict_type"):
        return f"{where}: {key} should be a table, not {given}"
    return f"{where}: {key} {problem['msg'].removeprefix('Input ')}, not {given}"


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
