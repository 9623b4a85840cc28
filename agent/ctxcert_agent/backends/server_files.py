"""The files that a server reads when it starts: its config, its model's folder and its chat template."""

import contextlib
import json
import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ctxcert import limits
from ctxcert.facts import digest, known
from ctxcert.v1.fact_pb2 import FACT_SOURCE_MODEL_FILE
from ctxcert_agent.backends.base import Description
from ctxcert_agent.cache import Cache
from ctxcert_agent.processes.local import LocalProcess

_PROMPT_FILES = ("tokenizer_config.json", "chat_template.jinja", "chat_template.json", "generation_config.json")


class Unsettled(Exception):
    """A file does not show what the server runs with. The message is a sentence for the cell's notes."""


def text_of_file(process: LocalProcess, name: str) -> str:
    """Return what one of the process's files holds now. Raises Unsettled if it cannot be read."""
    return _read(process, name)[1]


def text_at_start(process: LocalProcess, name: str, seen_before: Cache) -> str:
    """Return what a file held when the process read it. Raises Unsettled if that cannot be told."""
    path, text = _read(process, name)
    key = f"{process.instance} {name}"
    if not process.predates(path):
        seen_before.put(key, digest(text))
    if seen_before.get(key) != digest(text):
        raise Unsettled(f"{path.name} changed after the server started, and may not be what it runs with; restart it.")
    return text


def _read(process: LocalProcess, name: str) -> tuple[Path, str]:
    path = process.file(name)
    with contextlib.suppress(OSError):
        if path and path.is_file() and path.stat().st_size <= limits.SERVER_FILE_BYTES:
            return path, path.read_text(encoding="utf-8-sig", errors="replace")
    raise Unsettled(f"The server's file {Path(name).name} cannot be read; run ctxcert as the server's user.")


def parse_yaml(text: str, name: str) -> dict[Any, Any]:
    """Return the mapping in a YAML file. Raises Unsettled if it holds none."""
    import yaml  # here, so that agents and workers for other backends do not load it

    if len(text) > limits.SETTINGS_FILE_BYTES:
        raise Unsettled(
            f"The server's file {Path(name).name} is larger than {limits.in_mib(limits.SETTINGS_FILE_BYTES)}."
        )
    with contextlib.suppress(yaml.YAMLError, ValueError, RecursionError):
        mapping = yaml.safe_load(text) or {}
        if isinstance(mapping, dict):
            return mapping
    raise Unsettled(f"The server's file {Path(name).name} does not hold YAML settings.")


def with_config(process: LocalProcess, seen_before: Cache) -> LocalProcess:
    """Return the process as if its --config file had been given as flags, which is how vLLM and SGLang take it."""
    name = process.flag("--config")
    if not name:
        return process
    from_file = []
    for key, value in parse_yaml(text_at_start(process, name, seen_before), name).items():
        from_file += _as_flag(str(key).replace("_", "-"), value)
    own = [word for word in process.argv if word not in ("--config", name, f"--config={name}")]
    # The command line's own flags overrule the file's, so they come last. The words before them name the program.
    start = next((index for index, word in enumerate(own) if word.startswith("--")), len(own))
    return replace(process, argv=[*own[:start], *from_file, *own[start:]])


def _as_flag(name: str, value: object) -> list[str]:
    if value is None:
        return []
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    if isinstance(value, list):
        return [f"--{name}", *map(str, value)]
    if isinstance(value, dict):
        return [f"--{name}", json.dumps(value, default=str)]
    return [f"--{name}", str(value)]


def model_folder(process: LocalProcess, name: str | None) -> Path | None:
    """Return the model that the process means by a path, or by a repository in its Hugging Face cache."""
    if not name:
        return None
    if folder := process.file(name):
        return folder
    env = process.environment
    if env is None:
        return None
    caches = env.get("XDG_CACHE_HOME") or f"{env.get('HOME')}/.cache"
    home = env.get("HF_HOME") or f"{caches}/huggingface"
    usual_hub = env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    hub = process.flag("--download-dir") or usual_hub
    repository = f"{hub}/models--{name.replace('/', '--')}"
    revision = process.flag("--revision") or "main"
    with contextlib.suppress(Unsettled):
        revision = text_of_file(process, f"{repository}/refs/{revision}").strip()
    return process.file(f"{repository}/snapshots/{revision}")


def is_only_snapshot(folder: Path | None) -> bool:
    """Return whether a folder is the one revision of a model in a Hugging Face cache. Such files are never edited."""
    with contextlib.suppress(OSError):
        return folder is not None and folder.parent.name == "snapshots" and len(list(folder.parent.iterdir())) == 1
    return False


def prompting_digest(process: LocalProcess, folder: Path, seen_before: Cache) -> str | None:
    """Return a digest of the chat template and the sampling defaults of a server of Hugging Face models."""
    others = [model_folder(process, process.flag(flag)) for flag in ("--tokenizer", "--tokenizer-path")]
    others.append(model_folder(process, process.flag("--generation-config")))
    texts = []
    for each in filter(None, [folder, *others]):
        names = [process.name_of(each / name) for name in _PROMPT_FILES]
        for name in filter(process.file, names):
            is_downloaded = is_only_snapshot(each)
            texts.append(text_of_file(process, name) if is_downloaded else text_at_start(process, name, seen_before))
    template = process.flag("--chat-template")
    if template and process.file(template):  # otherwise the flag holds the template itself, or a built-in one's name
        texts.append(text_at_start(process, template, seen_before))
    return digest(repr(texts)) if texts else None


def add_start_files(
    description: Description, server: LocalProcess, model: str | None, seen_before: Cache
) -> LocalProcess | None:
    """Add a server and its model's folder to a description, and return it with its config file as flags.

    Return None, and leave a note, if its files do not show what it runs with.
    """
    description.process = server
    try:
        process = with_config(server, seen_before)
        folder = model_folder(process, model)
        prompting = prompting_digest(process, folder, seen_before) if folder and folder.is_dir() else None
    except Unsettled as problem:
        description.notes.append(str(problem))
        return None
    description.weights = folder
    description.weights_downloaded = is_only_snapshot(folder)
    description.facts |= known(FACT_SOURCE_MODEL_FILE, template_digest=prompting)
    return process


def stamps(process: LocalProcess, words: Iterable[str]) -> list[tuple[int, int]]:
    """Return the size and time of each program or file that a command names. Weights go by their digest instead."""
    found = []
    for word in words:
        name = word.rpartition("=")[2].strip("\"'")
        on_path = shutil.which(name, path=process.variable("PATH") or "")
        path = process.file(on_path or name) if name and not name.endswith(".gguf") else None
        with contextlib.suppress(OSError):
            if path and path.is_file() and path.suffix != ".log":
                found.append((path.stat().st_size, path.stat().st_mtime_ns))
    return found
