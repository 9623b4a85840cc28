"""A Hugging Face folder: config.json in GGUF's terms, and the headers of its safetensors files."""

import json
import math
from pathlib import Path
from typing import Any

from ctxcert.errors import ConfigError
from ctxcert_agent.model.gguf import Tensor
from ctxcert_agent.model.shape import MAX_LAYERS, whole

_MAX_JSON_BYTES = 32 * 2**20
_DTYPES = {"bfloat16": ("BF16", 2), "float16": ("F16", 2), "float32": ("F32", 4)}

Config = dict[str, Any]


def _parse(path: Path, data: bytes) -> Config:
    if len(data) > _MAX_JSON_BYTES:
        raise ConfigError(f"{path} holds over {_MAX_JSON_BYTES >> 20} MiB of JSON, which no model needs")
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} does not hold valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ConfigError(f"{path} does not hold a JSON object")
    return value


def _read_json(path: Path) -> Config:
    with path.open("rb") as file:
        return _parse(path, file.read(_MAX_JSON_BYTES + 1))


def read_config(path: Path) -> Config:
    """A multimodal model keeps its language model's dimensions one level down."""
    config = _read_json(path)
    if isinstance(config.get("text_config"), dict):
        config |= config["text_config"]
    if not isinstance(config.get("model_type"), str):
        raise ConfigError(f"{path} is not a model's config: it has no model_type")
    return config


def _first(config: Config, *keys: str) -> int | None:
    return next((config[key] for key in keys if whole(config.get(key))), None)


def as_gguf_metadata(config: Config) -> dict[str, object]:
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
        "expert_count": _first(config, "num_experts", "num_local_experts", "n_routed_experts"),
        "expert_used_count": _first(config, "num_experts_per_tok", "experts_per_token"),
        "full_attention_interval": _first(config, "full_attention_interval"),
        "ssm.conv_kernel": _first(config, "linear_conv_kernel_dim"),
        "ssm.state_size": _first(config, "linear_key_head_dim"),
        "ssm.group_count": _first(config, "linear_num_key_heads"),
        "ssm.inner_size": value_heads * (_first(config, "linear_value_head_dim") or 0),
    }
    if config.get("use_sliding_window") is not False:
        values["attention.sliding_window"] = _first(config, "sliding_window")
    if config["model_type"] in ("gemma3", "gemma3_text"):
        # Published Gemma 3 configs leave out whatever equals the defaults in transformers.
        for key, default in (("head_count", 8), ("head_count_kv", 4), ("key_length", 256)):
            values[f"attention.{key}"] = values[f"attention.{key}"] or default
    kinds = config.get("layer_types")
    if isinstance(kinds, list) and len(kinds) == layers:
        heads = values["attention.head_count_kv"] or values["attention.head_count"]
        recurrent = ("linear_attention", "mamba", "conv")
        values["attention.head_count_kv"] = [0 if kind in recurrent else heads for kind in kinds]
        values["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in kinds]
        values["full_attention_interval"] = None
    family = config["model_type"]
    return {"general.architecture": family} | {f"{family}.{key}": v for key, v in values.items() if v}


def quantization(config: Config) -> str | None:
    settings = config.get("quantization_config")
    if not isinstance(settings, dict):
        dtype = _DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")))
        return dtype[0] if dtype else None
    method, bits = settings.get("quant_method"), _first(settings, "bits")
    parts = [method if isinstance(method, str) else None, f"{bits}-bit" if bits else None]
    return " ".join(filter(None, parts)) or None


def weight_files(folder: Path) -> list[Path]:
    """The index decides, since some repositories carry the same weights a second time in another layout."""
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
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        data_bytes = path.stat().st_size - 8 - length
        if data_bytes < 0 or length > _MAX_JSON_BYTES:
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


def estimate_weights(config: Config) -> tuple[int, int] | None:
    """Bytes of all weights and of the routed experts, for an unquantised config that came without them."""
    dtype = _DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")))
    keys = ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
    hidden, layers, heads, vocabulary = sizes = [_first(config, key) or 0 for key in keys]
    if not dtype or not math.prod(sizes) or layers > MAX_LAYERS or "quantization_config" in config:
        return None
    head_size = _first(config, "head_dim") or hidden // heads
    attention = 2 * hidden * head_size * (heads + (_first(config, "num_key_value_heads") or heads))
    experts = _first(config, "num_experts", "num_local_experts", "n_routed_experts") or 0
    sparse = max(0, layers - (_first(config, "first_k_dense_replace") or 0)) if experts else 0
    expert = 3 * hidden * (_first(config, "moe_intermediate_size", "intermediate_size") or 0)
    total = (
        vocabulary * hidden * (1 if config.get("tie_word_embeddings", True) else 2)
        + layers * attention
        + (layers - sparse) * 3 * hidden * (_first(config, "intermediate_size") or 0)
        + sparse * expert * (experts + (_first(config, "n_shared_experts") or 0))
    )
    return total * dtype[1], sparse * expert * experts * dtype[1]
