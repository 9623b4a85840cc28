"""A directory of the operator's own code as the stable context."""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ctxcert import limits
from ctxcert.errors import ConfigError
from ctxcert.facts import digest
from ctxcert_agent.cache import state_of
from ctxcert_agent.workload.probes import defines_a_probe_name

# fmt: off
_SUFFIXES = {
    ".c", ".cc", ".cpp", ".cs", ".css", ".dart", ".ex", ".exs", ".go", ".h", ".hpp", ".hs", ".html", ".java", ".js",
    ".jsx", ".kt", ".lua", ".md", ".ml", ".php", ".proto", ".py", ".r", ".rb", ".rs", ".scala", ".sh", ".sql",
    ".swift", ".ts", ".tsx", ".vue", ".zig",
}
# fmt: on
# These hold other people's code, or built files.
_SKIPPED_FOLDERS = {"node_modules", "vendor", "third_party", "venv", "site-packages", "target", "build", "dist"}
_LINE_CHARS = 160


class _KnownDigest(NamedTuple):
    digest: str
    file_count: int  # how many of the directory's first files can change it
    state: str | None  # of those files; None if a change to them might not show


_known_digests: dict[Path, _KnownDigest] = {}


def read_code(root: Path) -> str:
    """Return a directory's source files as one text, in a fixed order.

    Hidden files and links are left out, since they may be secrets.
    """
    return _join(root, _source_files(root))


def code_digest(root: Path) -> str:
    """Return the digest of what `read_code` gives.

    An agent asks every minute, so the files are read only when one has changed, come or gone.
    """
    known = _known_digests.get(root)
    if known is None or not _still_holds(known, root):
        known = _read_digest(root)
        _known_digests[root] = known
    return known.digest


def _still_holds(known: _KnownDigest, root: Path) -> bool:
    if known.state is None:
        return False
    return known.state == state_of(itertools.islice(_source_files(root), known.file_count))


def _read_digest(root: Path) -> _KnownDigest:
    files = list(_source_files(root))
    state_before = state_of(files)
    unread = iter(files)
    code = _join(root, unread)
    read_count = len(files) - len(list(unread))
    file_count = read_count + 1  # one more, to see a file that is added at the end
    state = state_of(files[:file_count])
    if state_before is None or state_before != state_of(files):
        state = None  # a file may have changed while it was read
    return _KnownDigest(digest(code), file_count, state)


def _join(root: Path, files: Iterator[Path]) -> str:
    """Return the files' text, each under its name. No more files are taken once there is enough."""
    sections = []
    total_chars = 0
    for path in files:
        text = _read_source(path)
        if not text:
            continue
        name = os.fsencode(path.relative_to(root).as_posix()).decode(errors="replace")
        section = _sanitised(f"# {name}\n\n{text}") + "\n"
        sections.append(section)
        total_chars += len(section)
        if total_chars > limits.SOURCE_CHARS:
            break
    if not sections:
        raise ConfigError(f"{root} holds no source files that can be read as UTF-8")
    return "".join(sections)


def _read_source(path: Path) -> str:
    """Return a file's text, stripped. It is empty for a file that is too large, binary or not UTF-8."""
    try:
        if path.stat().st_size > limits.SOURCE_FILE_BYTES:
            return ""
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        return ""
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    if "\0" in text:
        return ""
    return text.strip()


def _source_files(root: Path) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in _visible(subfolders) if name not in _SKIPPED_FOLDERS]
        if len(Path(folder).parts) - len(root.parts) >= limits.NESTING_LEVELS:
            subfolders.clear()
        for name in _visible(names):
            path = Path(folder, name)
            if path.suffix.lower() in _SUFFIXES and path.is_file() and not path.is_symlink():
                yield path


def _visible(names: list[str]) -> list[str]:
    """Return the names that are not hidden, in order."""
    return sorted(name for name in names if not name.startswith("."))


def _sanitised(text: str) -> str:
    """Return the text in short lines, without what would disturb a measurement.

    `{{` opens a contenox macro and `<|` a special token, so both get a space. A line that defines a name such as
    MAX_RETRIES is dropped, since it would contradict a planted fact.
    """
    text = re.sub(r"\{(?=\{)|<(?=\|)", r"\g<0> ", text)
    lines = []
    for line in text.splitlines():
        if not defines_a_probe_name(line):
            lines += _wrapped(line.rstrip())
    return "".join(f"{line}\n" for line in lines)


def _wrapped(line: str) -> list[str]:
    if not line:
        return [""]
    return [line[start : start + _LINE_CHARS] for start in range(0, len(line), _LINE_CHARS)]
