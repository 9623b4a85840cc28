"""A Hugging Face folder: config.json in GGUF's terms, and the headers of its safetensors files."""

from pathlib import Path
from typing import Any, NamedTuple

from ctxcert import limits
from ctxcert.errors import ConfigError
from ctxcert.text.files import read_bytes
from ctxcert.text.nesting import TooComplex, parse_json
from ctxcert_agent.model.gguf import Tensor
from ctxcert_agent.model.shape import as_dimension

_EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")
_RECURRENT_LAYER_TYPES = ("linear_attention", "mamba", "conv")
# Published Gemma 3 configs leave out whatever equals the defaults in transformers.
_GEMMA3_DEFAULTS = {"attention.head_count": 8, "attention.head_count_kv": 4, "attention.key_length": 256}

Config = dict[str, Any]


class _Dtype(NamedTuple):
    gguf_name: str
    value_bytes: int


_DTYPES = {"bfloat16": _Dtype("BF16", 2), "float16": _Dtype("F16", 2), "float32": _Dtype("F32", 4)}


def _parse(path: Path, data: bytes) -> Config:
    try:
        value = parse_json(data)
    except TooComplex as error:
        raise ConfigError(f"{path} {error}") from None
    except ValueError as error:
        raise ConfigError(f"{path} does not hold valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ConfigError(f"{path} does not hold a JSON object")
    return value


def _read_json(path: Path) -> Config:
    return _parse(path, read_bytes(path, limits.MODEL_JSON_BYTES))


def read_config(path: Path) -> Config:
    """Return a config.json, flattened: a multimodal model keeps its language model's dimensions one level down."""
    config = _read_json(path)
    if isinstance(config.get("text_config"), dict):
        config |= config["text_config"]
    if not isinstance(config.get("model_type"), str):
        raise ConfigError(f"{path} is not a model's config: it has no model_type")
    return config


def _first(config: Config, *keys: str) -> int | None:
    """Return the value of the first of these keys that holds a dimension."""
    for key in keys:
        if dimension := as_dimension(config.get(key)):
            return dimension
    return None


def _dtype(config: Config) -> _Dtype | None:
    return _DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")))


def as_gguf_metadata(config: Config) -> dict[str, object]:
    """Return the config's dimensions under the keys that GGUF has for them. Those that it lacks are left out."""
    layers = _first(config, "num_hidden_layers", "n_layer")
    value_heads = _first(config, "linear_num_value_heads") or 0
    values: dict[str, object] = {
        "block_count": layers,
        "context_length": _first(config, "max_position_embeddings", "n_positions"),
        "embedding_length": _first(config, "hidden_size", "n_embd"),
        "attention.head_count": _first(config, "num_attention_heads", "n_head"),
        "attention.head_count_kv": _first(config, "num_key_value_heads"),
        "attention.key_length": _first(config, "head_dim"),
        "attention.kv_lora_rank": _first(config, "kv_lora_rank"),
        "attention.shared_kv_layers": _first(config, "num_kv_shared_layers"),
        "attention.sliding_window_pattern": _first(config, "sliding_window_pattern"),
        "rope.dimension_count": _first(config, "qk_rope_head_dim"),
        "expert_count": _first(config, *_EXPERT_COUNT_KEYS),
        "expert_used_count": _first(config, "num_experts_per_tok", "experts_per_token"),
        "full_attention_interval": _first(config, "full_attention_interval"),
        "ssm.conv_kernel": _first(config, "linear_conv_kernel_dim"),
        "ssm.state_size": _first(config, "linear_key_head_dim"),
        "ssm.group_count": _first(config, "linear_num_key_heads"),
        "ssm.inner_size": value_heads * (_first(config, "linear_value_head_dim") or 0),
    }
    if config.get("use_sliding_window") is not False:
        values["attention.sliding_window"] = _first(config, "sliding_window")
    family = config["model_type"]
    if family in ("gemma3", "gemma3_text"):
        for key, default in _GEMMA3_DEFAULTS.items():
            values[key] = values[key] or default
    layer_types = config.get("layer_types")
    if isinstance(layer_types, list) and len(layer_types) == layers:
        heads = values["attention.head_count_kv"] or values["attention.head_count"]
        values["attention.head_count_kv"] = [0 if each in _RECURRENT_LAYER_TYPES else heads for each in layer_types]
        values["attention.sliding_window_pattern"] = [each == "sliding_attention" for each in layer_types]
        values["full_attention_interval"] = None
    return {"general.architecture": family} | {f"{family}.{key}": value for key, value in values.items() if value}


def quantization(config: Config, folder: Path) -> str | None:
    """Return a name for how the weights are quantised, such as `awq 4-bit`, if a file beside them tells."""
    settings = config.get("quantization_config") or config.get("quantization")  # the second is MLX's
    if not isinstance(settings, dict):
        return _modelopt_algorithm(folder / "hf_quant_config.json")
    words = []
    method = settings.get("quant_method")
    if isinstance(method, str) and method:
        words.append(method)
    if bits := _first(settings, "bits"):
        words.append(f"{bits}-bit")
    return " ".join(words) or None


def _modelopt_algorithm(path: Path) -> str | None:
    settings = _read_json(path).get("quantization") if path.is_file() else None
    algorithm = settings.get("quant_algo") if isinstance(settings, dict) else None
    return f"modelopt {algorithm}" if isinstance(algorithm, str) else None


def stated_type(config: Config) -> str | None:
    """Return the type that the model computes in, such as `BF16`. Quantised weights may state one too."""
    dtype = _dtype(config)
    return dtype.gguf_name if dtype else None


def openvino_files(folder: Path) -> list[Path]:
    """Return the weights of a model that was converted for OpenVINO."""
    return sorted(file for file in folder.glob("openvino_*model.bin"))


def openvino_type(folder: Path) -> str | None:
    """Return how such a model's weights are stored. Its config.json still states the original's type."""
    path = folder / "openvino_config.json"
    dtype = _read_json(path).get("dtype") if path.is_file() else None
    return dtype if isinstance(dtype, str) else None


def weight_files(folder: Path) -> list[Path]:
    """Return the safetensors files that hold the model, in order.

    The index decides, since some repositories carry the same weights a second time in another layout.
    """
    present = sorted(folder.glob("*.safetensors"))
    index = folder / "model.safetensors.index.json"
    if not present or not index.is_file():
        return [file for file in present if file.name == "model.safetensors"] or present
    weight_map = _read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ConfigError(f"{index} has no weight_map")
    names = {str(name) for name in weight_map.values()}
    if missing := names - {file.name for file in present}:
        raise ConfigError(f"{folder} lacks {min(missing)!r}, which its index lists")
    return [file for file in present if file.name in names]


def read_tensors(path: Path) -> list[Tensor]:
    """Return the tensors that the header of a safetensors file lists."""
    if path.is_fifo():  # opening it would wait for ever
        raise ConfigError(f"{path} is not a regular file")
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        data_bytes = path.stat().st_size - 8 - length
        if data_bytes < 0 or length > limits.MODEL_JSON_BYTES:
            raise ConfigError(f"{path} is not a sound safetensors file: its header claims {length} bytes")
        header = _parse(path, file.read(length))
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in header.items():
        match entry:
            case {"dtype": str(dtype), "data_offsets": [int(start), int(end)]} if 0 <= start <= end <= data_bytes:
                tensors.append(Tensor(name, dtype, end - start))
            case _:
                raise ConfigError(f"{path}: tensor {name[:80]!r} is not within the file; is it truncated?")
    return tensors
