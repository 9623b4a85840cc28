"""The operator's own contenox agent: a JSON chain, a Markdown declaration, or a folder of declarations."""

import json
import re
from pathlib import Path
from typing import Any

from ctxcert import limits
from ctxcert.errors import ConfigError
from ctxcert.facts import digest
from ctxcert.text.files import read_bytes, read_text
from ctxcert.text.nesting import too_deep
from ctxcert_agent.callers.chain import on_model, read_chain
from ctxcert_agent.target import LEAN, LEAN_AGENT
from ctxcert_agent.wire.loose_json import dig, parse

# A declaration is measured under this name. Its own may be any YAML, which only contenox can read.
_OUR_NAME = "measured"
_FIRST_FILE = "agent.md"
_OPTIONAL_FILES = ("recovery.md", "failure.md")
_HEADER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*$", re.DOTALL | re.MULTILINE)
_NAME = re.compile(r"""^["']?name["']?[ \t]*:.*""", re.MULTILINE)
_COMMENT = re.compile(r"^[ \t]*#.*", re.MULTILINE)
# contenox starts or contacts these servers to list their tools, whatever the model says.
_BRINGS_SERVERS = re.compile(r"""(mcpServers|remoteTools)["']?\s*:""", re.IGNORECASE)


def find_agent(name_or_path: str, roots: list[Path]) -> Path:
    """Return the file or folder of an agent. A name is looked for in the `.contenox` folder of each root."""
    if name_or_path == LEAN:
        return LEAN_AGENT
    given = Path(name_or_path)
    if given.suffix or given.name != name_or_path:
        if not given.exists():
            raise ConfigError(f"--agent: there is no file {given}")
        return given.absolute()
    folders = [root / ".contenox" for root in roots]
    for folder in folders:
        for place in (f"chain-agent-{given}.json", f"agents/{given}.md", f"agents/{given}"):
            if (folder / place).exists():
                return (folder / place).absolute()
    searched = " or ".join(dict.fromkeys(str(folder / "agents") for folder in folders))
    raise ConfigError(f"--agent: there is no agent {name_or_path!r} in {searched}; pass its file, or {LEAN}")


class OwnAgent:
    """An agent that is safe to measure. Raises ConfigError for one that is not."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.is_declaration = path.is_dir() or path.suffix.lower() == ".md"
        if self.is_declaration:
            self._files = _read_declarations(path)
            self.text = "\n".join(f"{name}\n{text}" for name, text in self._files.items())
        else:
            self._chain = read_chain(path)
            self.text = json.dumps(self._chain, sort_keys=True)
        self.digest = digest(self.text)

    def install(self, home: Path) -> None:
        """Put the declarations where contenox finds them in this home."""
        for name, text in self._files.items():
            file = home / ".contenox" / "agents" / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text, encoding="utf-8")

    def chain(self, home: Path) -> dict[str, Any]:
        """Return the agent's chain, on the default model. contenox must have compiled a declaration in this home."""
        chain = read_chain(self._compiled(home)) if self.is_declaration else self._chain
        tasks = []
        for task in chain["tasks"]:
            config = task.get("execute_config")
            tasks.append(task | {"execute_config": _for_measuring(config)} if config else task)
        return chain | {"tasks": tasks}

    def _compiled(self, home: Path) -> Path:
        for file in (home / ".contenox" / ".generated").glob("chain-agent-*.json"):
            if dig(parse(read_bytes(file, limits.CHAIN_FILE_BYTES)), "id") == _OUR_NAME:
                return file
        raise ConfigError(f"contenox made no agent of {self._path}; `contenox agent list` says why")


def _for_measuring(config: dict[str, Any]) -> dict[str, Any]:
    """Return a task's config on the default model, and with no cap on one read.

    One of the script's files stands for many reads of a real session, so such a cap would cut what no user loses.
    """
    config = on_model(config, "{{var:model}}")
    if not config.get("tools"):
        return config
    try:
        policies = dict(config.get("tools_policies") or {})
        policies["local_fs"] = dict(policies.get("local_fs") or {}) | {"_max_output_bytes": "0"}
    except (TypeError, ValueError):
        raise ConfigError("the agent's tools_policies must hold a table for each tool") from None
    return config | {"tools_policies": policies}


def _read_declarations(path: Path) -> dict[str, str]:
    """Return the text of each declaration, under its name in contenox's folder of agents."""
    if path.name == _FIRST_FILE:
        path = path.parent
    if not path.is_dir():
        return {f"{_OUR_NAME}.md": _renamed(_read_declaration(path), path)}
    texts = {}
    size_bytes = 0
    for file in _files_of_tree(path):
        text = _read_declaration(file)
        texts[f"{_OUR_NAME}/{file.relative_to(path)}"] = text
        size_bytes += len(text.encode())
        if size_bytes > limits.CHAIN_FILE_BYTES:
            raise ConfigError(f"the files of {path} are larger than {limits.in_mib(limits.CHAIN_FILE_BYTES)} together")
    first = f"{_OUR_NAME}/{_FIRST_FILE}"
    return texts | {first: _renamed(texts[first], path / _FIRST_FILE)}


def _files_of_tree(folder: Path, level: int = 1) -> list[Path]:
    """Return the files that contenox reads of an agent's folder. It follows no link to a branch."""
    if level > limits.NESTING_LEVELS:
        raise ConfigError(f"{folder} {too_deep()}")
    files = [folder / _FIRST_FILE, *(folder / name for name in _OPTIONAL_FILES if (folder / name).exists())]
    for branch in sorted(file.parent for file in folder.glob(f"*/{_FIRST_FILE}")):
        if not branch.is_symlink():
            files += _files_of_tree(branch, level + 1)
    return files


def _read_declaration(file: Path) -> str:
    """Return a declaration's text. Raises ConfigError if it is none, or if it brings servers."""
    text = read_text(file, limits.CHAIN_FILE_BYTES)
    header = _HEADER.match(text)
    if not header:
        raise _no_declaration(file)
    if brought := _BRINGS_SERVERS.search(_COMMENT.sub("", header[1])):
        raise ConfigError(
            f"{file} has the key {brought[1]}, and contenox would start or contact those servers; "
            "measure a copy without it"
        )
    return text


def _renamed(text: str, file: Path) -> str:
    header = _HEADER.match(text)
    named = header and _NAME.search(text, *header.span(1))
    if not named:
        raise _no_declaration(file)
    return f"{text[: named.start()]}name: {_OUR_NAME}{text[named.end() :]}"


def _no_declaration(file: Path) -> ConfigError:
    return ConfigError(f"{file} is not an agent's declaration: it does not begin with a header that has a name")
