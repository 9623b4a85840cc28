"""Find a model's files and read its facts and shape from their headers."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from ctxcert.errors import ConfigError
from ctxcert.facts import Facts, known
from ctxcert.v1.fact_pb2 import FACT_SOURCE_MODEL_FILE
from ctxcert.v1.hardware_pb2 import ModelShape
from ctxcert_agent.cache import unless_unchanged
from ctxcert_agent.model import gguf, huggingface
from ctxcert_agent.model.shape import shape_from_gguf_metadata, shape_from_tensors, whole

_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")


@dataclass(frozen=True)
class ModelFile:
    facts: Facts
    shape: ModelShape
    files: list[Path]  # the weights, in order; empty for a config that came without them


def read_model(path: Path) -> ModelFile:
    """Read a GGUF file, any shard of one, a Hugging Face folder or its config.json."""
    try:
        if path.is_dir():
            path = _model_in(path)
        if not path.is_file():  # opening a pipe would wait for ever
            raise ConfigError(f"{path} is not a regular file" if path.exists() else f"{path} does not exist")
        return _read_huggingface(path) if path.suffix == ".json" else _read_gguf_once(path)
    except OSError as error:
        raise ConfigError(f"cannot read {error.filename or path}: {error.strerror}") from None


def _model_in(folder: Path) -> Path:
    config = folder / "config.json"
    models = {_shard_paths(file)[0] for file in folder.glob("*.gguf") if "mmproj" not in file.name}
    if config.exists() and (not models or any(folder.glob("*.safetensors"))):
        return config
    if len(models) != 1:
        raise ConfigError(f"{folder} holds {len(models)} GGUF models and no other; name the model's file")
    return models.pop()


def _shard_paths(path: Path) -> list[Path]:
    match = _SHARD.fullmatch(path.name)
    if not match or not int(match[3]):
        return [path]
    return [path.with_name(f"{match[1]}-{n:05}-of-{match[3]}.gguf") for n in range(1, int(match[3]) + 1)]


def _read_gguf(path: Path) -> ModelFile:
    files = _shard_paths(path)
    metadata: dict[str, object] = {}
    tensors: list[gguf.Tensor] = []
    strings = 0
    for number, file in enumerate(files):
        if not file.is_file():
            raise ConfigError(f"{file} is missing; it is shard {number + 1} of {len(files)}")
        header = gguf.read_header(file)
        count, position = header.metadata.get("split.count") or 1, header.metadata.get("split.no", 0)
        if (position, count) != (number, len(files)):
            raise ConfigError(
                f"{file} has split.no {position!r} and split.count {count!r}, which its name does not show; "
                "shards must keep names such as model-00001-of-00003.gguf"
            )
        metadata = metadata or header.metadata
        tensors += header.tensors
        strings += header.strings + len(header.metadata)
        if len(tensors) > gguf.MAX_TENSORS or strings > gguf.MAX_STRINGS:
            raise ConfigError(f"the shards of {path} claim more tensors or strings than any model has")
    if (expected := metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise ConfigError(f"the shards of {path} hold {len(tensors)} tensors, not the {expected!r} promised")
    if not isinstance(metadata.get("general.architecture"), str) or not any(t.size_bytes for t in tensors):
        raise ConfigError(f"{path} is not a model: it names no architecture or holds no weights")
    if metadata.get("general.type", "model") != "model":
        raise ConfigError(f"{path} is not a model: its type is {metadata['general.type']!r}")
    file_type = metadata.get("general.file_type")
    quantization = gguf.FILE_TYPES.get(file_type) if isinstance(file_type, int) else None
    facts = _facts(metadata, quantization or _main_type(tensors))
    return ModelFile(facts, shape_from_tensors(metadata, tensors), files)


# An agent looks at every model every minute, and stepping over a vocabulary takes tens of milliseconds.
_read_gguf_once = unless_unchanged(_read_gguf, _shard_paths)


def _read_huggingface(path: Path) -> ModelFile:
    config = huggingface.read_config(path)
    metadata = huggingface.as_gguf_metadata(config)
    files = huggingface.weight_files(path.parent)
    tensors = [tensor for file in files for tensor in huggingface.read_tensors(file)]
    if config.get("tie_word_embeddings") is True:  # a stored copy of a tied matrix is never loaded
        tensors = [tensor for tensor in tensors if not tensor.name.endswith("lm_head.weight")]
    if tensors:
        shape = shape_from_tensors(metadata, tensors)
    else:
        files = sorted(path.parent.glob("pytorch_model*.bin"))
        total, experts = huggingface.estimate_weights(config) or (None, None)
        shape = shape_from_gguf_metadata(metadata, sum(file.stat().st_size for file in files) or total)
        if experts and not files:
            shape.expert_bytes = experts
    return ModelFile(_facts(metadata, huggingface.quantization(config) or _main_type(tensors)), shape, files)


def _main_type(tensors: list[gguf.Tensor]) -> str | None:
    sizes: Counter[str | None] = Counter()
    for tensor in tensors:
        sizes[tensor.type_name] += tensor.size_bytes
    return sizes.most_common(1)[0][0] if sizes else None


def _facts(metadata: dict[str, object], quantization: str | None) -> Facts:
    family = str(metadata["general.architecture"])
    return known(
        FACT_SOURCE_MODEL_FILE,
        model_family=_printable(family),
        quantization=_printable(quantization or ""),
        trained_tokens=whole(metadata.get(f"{family}.context_length")),
    )


def _printable(text: str) -> str:
    """These names come from a download and end up on terminals."""
    return "".join(filter(str.isprintable, text[:64]))
