"""The files in a contenox folder that hold its limits, and what each should become."""

import json
import os
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import tomlkit

from ctxcert.errors import ConfigError
from ctxcert.limits import CHAIN_FILE_BYTES, SETTINGS_FILE_BYTES
from ctxcert.text.files import read_bytes
from ctxcert.text.nesting import TooComplex, parse_json
from ctxcert.text.toml import parse_toml
from ctxcert.v1.record_pb2 import Record
from ctxcert_agent.callers.generations import V0, V1, Generation
from ctxcert_cli.settings import edits
from ctxcert_cli.settings.limits import Limits, generation_in, limits_of

_FOLDER = ".contenox"
_AGENTS_TOML = "agents.toml"
# v1 compiles agents.toml into this folder, but `acp` loads its chain first, and `chat` never compiles it again.
_GENERATED = ".generated"
_AGENT_CHAINS = "chain-agent-*.json"
# Autocompletion is left out, since it has a model of its own.
_PATTERNS = {
    V0.version: [
        "default-acp-chain.json",
        "headless-acp-chain.json",
        "default-chain.json",
        "default-run-chain.json",
        "chain-compact.json",
    ],
    V1.version: [
        _AGENTS_TOML,
        _AGENT_CHAINS,
        f"{_GENERATED}/{_AGENT_CHAINS}",
        *(
            f"{folder}chain-{job}-default.json"
            for folder in ("", "system/")
            for job in ("compact", "oracle", "planner")
        ),
    ],
}


class Change(NamedTuple):
    """A file that differs from the limits."""

    path: Path
    edits: list[edits.Edit]
    old_text: str
    new_text: str

    @property
    def is_generated(self) -> bool:
        return self.path.parent.name == _GENERATED


def usual_home() -> Path:
    return Path.home() / _FOLDER


def workspace_here() -> Path:
    """Return the folder whose files win over the home's for a contenox that is started here. It may not exist."""
    here = Path.cwd()
    for folder in (here, *here.parents):
        if os.path.lexists(folder / _FOLDER / "workspace.id"):
            return folder / _FOLDER
    return here / _FOLDER


def files_of(folder: Path, generation: Generation) -> list[Path]:
    try:
        return [path for pattern in _PATTERNS[generation.version] for path in sorted(folder.glob(pattern))]
    except OSError as error:
        raise ConfigError(f"cannot read {folder}: {error.strerror}") from None


def limits_at(folder: Path, record: Record, chars_per_token: float | None = None) -> Limits:
    """Return the limits for the generation that was measured, unless the folder only has the files of the other."""
    generation = generation_in(record)
    other = V1 if generation == V0 else V0
    if files_of(folder, other) and not files_of(folder, generation):
        generation = other
    return limits_of(record, generation, chars_per_token)


def changes_in(folder: Path, limits: Limits, *, overlay: bool = False) -> list[Change]:
    """Return the changes that the folder needs. Every file is read before any is written.

    An `overlay` is a workspace, which inherits from the home and may have lower limits.
    """
    changes = []
    for path in files_of(folder, limits.generation):
        with _explained(path):
            limit_bytes = SETTINGS_FILE_BYTES if path.name == _AGENTS_TOML else CHAIN_FILE_BYTES
            text = read_bytes(path, limit_bytes).decode()
            if text.startswith("\ufeff"):
                raise ConfigError(f"{path} has a byte order mark, so contenox cannot read it", "save it without one")
            plan = _toml_change if path.name == _AGENTS_TOML else _chain_change
            changes.append(plan(path, text, limits, overlay))
    has_compiled_chains = any(change.is_generated for change in changes)
    if has_compiled_chains and not overlay and not os.path.lexists(folder / _AGENTS_TOML):
        # Without the file, contenox would compile its own defaults into the chains again.
        changes.insert(0, _toml_change(folder / _AGENTS_TOML, "", limits, overlay))
    return [change for change in changes if change.edits]


def _toml_change(path: Path, text: str, limits: Limits, overlay: bool) -> Change:
    values = parse_toml(text)
    needed = edits.agents_toml_edits(values, limits, overlay=overlay)
    document = tomlkit.parse(text)
    edits.apply(document, needed)
    new_text = tomlkit.dumps(document)
    # This file also holds contenox's permissions, so nothing else in it may move to another table.
    edits.apply(values, needed)
    if tomllib.loads(new_text) != values:
        raise ConfigError(f"cannot edit {path} without changing its other keys", "set the values by hand")
    return Change(path, needed, text, new_text)


def _chain_change(path: Path, text: str, limits: Limits, overlay: bool) -> Change:
    chain = parse_json(text)
    keep_lower = overlay or path.match(_AGENT_CHAINS)  # one agent may have a lower limit than the rest
    needed = list(edits.chain_limit_edits(chain, limits, keep_lower=keep_lower))
    if not path.name.startswith("chain-compact"):  # that one has to work on a conversation that is too long
        needed += edits.shift_edits(chain)
    if limits.generation == V0:
        needed += edits.on_failure_edits(chain)
    if path.parent.name == _GENERATED:
        needed += edits.compiled_report_edits(chain)
    else:  # agents.toml cannot always cap the reads, and contenox would then take the cap out of what it compiles
        needed += edits.chain_read_edits(chain, limits, keep_lower=keep_lower)
    edits.apply(chain, needed)
    return Change(path, needed, text, json.dumps(chain, indent=2, ensure_ascii=False) + "\n")


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    """Name the file and the cause. No other encoding is tried, since contenox would not read it either."""
    try:
        yield
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8, so contenox cannot read it", "save it as UTF-8") from None
    except TooComplex as error:
        raise ConfigError(f"{path} {error}") from None
    except (ValueError, edits.WrongShape) as error:
        raise ConfigError(f"{path} is not valid: {error}") from None
