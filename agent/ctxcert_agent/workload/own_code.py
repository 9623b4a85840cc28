"""A directory of the operator's own code as the stable context."""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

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
_NOT_THEIRS = {"node_modules", "vendor", "third_party", "venv", "site-packages", "target", "build", "dist"}
_LARGEST_FILE_BYTES = 1 << 20
_ENOUGH_CHARS = 8 << 20
_LINE_CHARS = 160

# By directory: how many of its first files bear on the digest, their state, and the digest.
_digests: dict[Path, tuple[int, str | None, str]] = {}


def read_code(root: Path) -> str:
    """Its source files in a fixed order. Hidden files and links are left out, since they may be secrets."""
    return _join(root, _source_files(root))


def code_digest(root: Path) -> str:
    """An agent asks every minute, so the files are read only when one has changed, come or gone."""
    count, state, known = _digests.get(root, (0, None, ""))
    if state is None or state != state_of(itertools.islice(_source_files(root), count)):
        files = list(_source_files(root))
        before, unread = state_of(files), iter(files)
        known = digest(_join(root, unread))
        count = len(files) - len(list(unread)) + 1  # one more, to see a file that is added at the end
        state = state_of(files[:count])
        _digests[root] = count, state if before and before == state_of(files) else None, known
    return known


def _join(root: Path, files: Iterator[Path]) -> str:
    parts, size = [], 0
    for path in files:
        try:
            text = path.read_text("utf-8-sig") if path.stat().st_size <= _LARGEST_FILE_BYTES else ""
        except UnicodeDecodeError:
            continue
        except OSError as error:
            raise ConfigError(f"cannot read {path}: {error.strerror}") from None
        if text.strip() and "\0" not in text:
            name = os.fsencode(path.relative_to(root).as_posix()).decode(errors="replace")
            parts.append(_harmless(f"# {name}\n\n{text.strip()}") + "\n")
            size += len(parts[-1])
        if size > _ENOUGH_CHARS:
            break
    if not parts:
        raise ConfigError(f"{root} holds no source files that can be read as UTF-8")
    return "".join(parts)


def _source_files(root: Path) -> Iterator[Path]:
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in _NOT_THEIRS)
        for path in (Path(folder, name) for name in sorted(names) if not name.startswith(".")):
            if path.suffix.lower() in _SUFFIXES and path.is_file() and not path.is_symlink():
                yield path


def _harmless(text: str) -> str:
    """`{{` opens a contenox macro, `<|` a special token, and their MAX_RETRIES would contradict ours."""
    text = re.sub(r"\{(?=\{)|<(?=\|)", r"\g<0> ", text)
    lines = [line.rstrip() for line in text.splitlines() if not defines_a_probe_name(line)]
    return "".join(f"{line[i : i + _LINE_CHARS]}\n" for line in lines for i in range(0, len(line) or 1, _LINE_CHARS))
