"""A directory of the operator's own code as the stable context."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from ctxcert.errors import ConfigError
from ctxcert_agent.workload.probes import defines_a_probe_name

_SUFFIXES = {
    *[
        ".c",
        ".cc",
        ".cpp",
        ".cs",
        ".css",
        ".dart",
        ".ex",
        ".exs",
        ".go",
        ".h",
        ".hpp",
        ".hs",
        ".html",
        ".java",
        ".js",
        ".jsx",
        ".kt",
        ".lua",
        ".md",
        ".ml",
        ".php",
    ],
    *[".proto", ".py", ".r", ".rb", ".rs", ".scala", ".sh", ".sql", ".swift", ".ts", ".tsx", ".vue", ".zig"],
}
_NOT_THEIRS = {"node_modules", "vendor", "third_party", "venv", "site-packages", "target", "build", "dist"}
_LARGEST_FILE_BYTES = 1 << 20
_ENOUGH_CHARS = 8 << 20
_LINE_CHARS = 160


def read_code(root: Path) -> str:
    """Its source files in a fixed order. Hidden files and links are left out, since they may be secrets."""
    parts, size = [], 0
    for path in _source_files(root):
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
