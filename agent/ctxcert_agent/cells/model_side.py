"""The part of a cell that the backend and the model's files tell. It is remembered for when they tell less."""

import json
from collections.abc import Sequence
from pathlib import Path

from google.protobuf import json_format

from ctxcert.errors import ConfigError
from ctxcert.facts import Facts, known, text_of
from ctxcert.v1 import fact_pb2
from ctxcert.v1.cell_pb2 import Cell
from ctxcert.v1.hardware_pb2 import ModelShape
from ctxcert_agent.backends.base import Backend, Description, PartOnHost
from ctxcert_agent.cache import Cache, weights_digest
from ctxcert_agent.model.files import PLAIN_TYPES, read_model
from ctxcert_agent.processes.local import LocalProcess

_FILE_CHANGED = "The model's file changed after the server started, and may not be what it serves; restart it."
_LINKED_AWAY = "The model's files are links that cannot be followed from outside the server's container."


def model_side(backend: Backend, description: Description, cache_dir: Path) -> tuple[Cell, bool]:
    """Return a cell without hardware, route or declared facts, and whether it is whole.

    It is not whole if the backend tells little of the model now, and nothing that still holds is remembered.
    """
    if not description.setup:
        return _read(backend, description, cache_dir)[0], True
    cache = Cache(cache_dir / "models.jsonl")
    key = repr([backend.target.url, backend.model, description.setup])
    stored = cache.get(key)
    if description.is_sketch and stored and (remembered := _recalled(stored, description.process, cache_dir)):
        return remembered, True
    cell, files = _read(backend, description, cache_dir)
    if description.is_sketch:
        return cell, False
    cache.put(key, json.dumps([json_format.MessageToDict(cell), _lasting_names(description, files)], sort_keys=True))
    return cell, True


def _lasting_names(description: Description, files: Sequence[Path]) -> list[str]:
    """Return the server's names for the files. There are none if only a child's own container has them."""
    server = description.process
    holder = description.model_process
    if server is None or holder is None:
        return []
    names = [holder.name_of(file) for file in files]
    paths = [server.file(name) for name in names]
    return names if all(path and path.samefile(file) for path, file in zip(paths, files, strict=True)) else []


def _recalled(stored: str, server: LocalProcess | None, cache_dir: Path) -> Cell | None:
    """Return a remembered cell, or None if the model's files are other ones by now."""
    fields, names = json.loads(stored)
    cell = json_format.ParseDict(fields, Cell(), ignore_unknown_fields=True)
    files = [path for name in names if server and (path := server.file(name))]
    try:
        is_same = not names or weights_digest(files, cache_dir) == text_of(cell.facts, "model_digest")
    except OSError:
        return None
    return cell if is_same else None


def _read(backend: Backend, description: Description, cache_dir: Path) -> tuple[Cell, Sequence[Path]]:
    cell = Cell(capacity=description.capacity, shape=description.shape, notes=description.notes)
    facts = description.facts | known(fact_pb2.FACT_SOURCE_BACKEND, backend=backend.name)
    files: Sequence[Path] = []
    try:
        from_files, files = _read_model_files(cell, description, backend, cache_dir)
        facts |= from_files
    except (ConfigError, OSError) as error:
        cell.notes.append(f"The model's files could not be read: {error}.")
    description.check_process()
    _apply_conversion(cell, facts, description.converted_to)
    facts = known(fact_pb2.FACT_SOURCE_DERIVED, offload=_offload(cell, description)) | facts
    for name, fact in facts.items():
        cell.facts[name].CopyFrom(fact)
    cell.traits.CopyFrom(backend.traits(description, text_of(facts, "backend_settings")))
    if text_of(facts, "offload") == "partial" and description.weights_on_host:
        cell.traits.asked_share = _asked_share(cell.shape, description)
    return cell, files


def _read_model_files(
    cell: Cell, description: Description, backend: Backend, cache_dir: Path
) -> tuple[Facts, Sequence[Path]]:
    """Return the facts in the model's files and those files, and set the cell's shape."""
    process = description.model_process
    if description.weights is None or process is None:
        return {}, []
    model = read_model(description.weights)
    if not all(map(process.sees, model.files)):
        cell.notes.append(_LINKED_AWAY)
        return {}, []
    if "model_digest" in description.facts or not model.files:
        cell.shape.CopyFrom(model.shape)
        return model.facts, []
    digest = _served_digest(model.files, process, description, backend, cache_dir)
    if digest is None:
        cell.notes.append(_FILE_CHANGED)
        return {}, []
    cell.shape.CopyFrom(model.shape)
    return model.facts | known(fact_pb2.FACT_SOURCE_MODEL_FILE, model_digest=digest), model.files


def _served_digest(
    files: Sequence[Path], process: LocalProcess, description: Description, backend: Backend, cache_dir: Path
) -> str | None:
    """Return the digest of the files, or None if they may not be the weights that the process has loaded.

    A file also looks newer than the process after chmod, chown, touch or a new hard link. So its content is compared
    with what this process was first seen to have.
    """
    key = f"{process.instance} {backend.model}"
    if description.weights_downloaded:  # its own download is newer than it too, but it fetches no second one
        digest = weights_digest(files, cache_dir)
        if backend.seen_before.get(key) not in (None, digest):
            return None
        backend.seen_before.put(key, digest)
        return digest
    if backend.loads_on_demand:
        return weights_digest(files, cache_dir)
    size_key = f"{key} {[file.stat().st_size for file in files]}"
    loaded = backend.seen_before.get(size_key)
    if loaded is None and any(map(process.predates, files)):
        return None  # no need to hash them
    digest = weights_digest(files, cache_dir)
    if any(map(process.predates, files)):
        return digest if digest == loaded else None
    backend.seen_before.put(size_key, digest)
    return digest


def _apply_conversion(cell: Cell, facts: Facts, converted_to: str | None) -> None:
    """Name the type into which the server turns plain weights. Their size on disk then says nothing of memory."""
    stored_type = text_of(facts, "quantization")
    if not converted_to or stored_type not in PLAIN_TYPES or stored_type == converted_to:
        return
    facts |= known(fact_pb2.FACT_SOURCE_PROCESS, quantization=converted_to)
    for size in ("weights_bytes", "unread_bytes", "expert_bytes"):
        cell.shape.ClearField(size)


def _offload(cell: Cell, description: Description) -> str | None:
    """Return the `offload` fact as far as settings show it. Only the driver can show that it is "full"."""
    layer_limit = description.gpu_layer_limit
    if layer_limit == 0 or description.uses_no_gpu:
        return "none"
    if layer_limit is not None and layer_limit <= cell.shape.layers:
        return "partial"
    if description.part_on_host is PartOnHost.YES:
        return "partial"
    return None


def _asked_share(shape: ModelShape, description: Description) -> float:
    """Return the least share of the weights that a split's settings leave on the accelerator."""
    share = 1.0
    if description.gpu_layer_limit is not None and description.gpu_layer_limit <= shape.layers:
        share = description.gpu_layer_limit / (shape.layers + 1)
    if description.weights_on_host == "experts":
        streamed_bytes = shape.weights_bytes - shape.unread_bytes
        share *= 1 - shape.expert_bytes / streamed_bytes if streamed_bytes > 0 else 0
    return share
