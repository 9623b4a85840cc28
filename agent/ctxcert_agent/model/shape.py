"""A model's shape from its dimensions, named as GGUF names them, and from its list of tensors."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ctxcert.v1.hardware_pb2 import CacheLayers, ModelShape
from ctxcert_agent.model.gguf import Tensor

MAX_LAYERS = 2048

# Architectures whose cache the rules below describe, by GGUF and Hugging Face name without punctuation.
# fmt: off
_KNOWN = frozenset({
    "llama", "mistral", "mistral3", "mixtral", "qwen2", "qwen2moe", "qwen3", "qwen3moe", "qwen3next",
    "qwen35", "qwen35moe", "gemma", "gemma2", "gemma3", "gptoss", "deepseek2", "deepseekv2", "deepseekv3",
    "phi3", "granite", "granitemoe", "cohere2", "smollm3", "glm4", "glm4moe",
})
# fmt: on
# Every nth layer keeps all tokens and the others slide. Files of these architectures often omit n.
_SLIDING_PERIODS = {"gemma2": 2, "gemma3": 6, "gptoss": 2, "cohere2": 4}

_EMBEDDING = re.compile(r"^token_embd\.|embed_tokens\.")
_OUTPUT = re.compile(r"^output\.weight|lm_head\.")
_SIDE_TENSORS = re.compile(
    r"^(v|a|mm|mtp)\.|per_layer_token_embd|embed_tokens_per_layer|position_embd|\.nextn\."
    r"|vision|visual\.|audio|multi_modal_projector"
)
_EXPERTS = re.compile(r"_exps[._]|\.experts\.")
_LAYER = re.compile(r"(?:^blk|\blayers)\.(\d{1,6})\.")


def whole(value: object) -> int | None:
    """A dimension, or None for anything that cannot be one."""
    return value if type(value) is int and 0 < value < 2**31 else None


class _Dimensions:
    def __init__(self, metadata: Mapping[str, object]) -> None:
        architecture = str(metadata.get("general.architecture"))
        self.family = re.sub(r"[-_.]", "", architecture).removesuffix("text")
        prefix = architecture + "."
        self.values = {key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)}
        # Multi-token prediction layers are counted as blocks, but plain decoding never runs them.
        layers = (self.get("block_count") or 0) - (self.get("nextn_predict_layers") or 0)
        self.layers = layers if 0 < layers <= MAX_LAYERS else 0

    def get(self, key: str) -> int | None:
        return whole(self.values.get(key))

    def by_layer(self, key: str) -> list[int] | None:
        value = self.values.get(key)
        values: list[Any] = value if isinstance(value, list) else [value] * self.layers
        if len(values) < self.layers or not all(isinstance(n, int) and 0 <= n < 2**16 for n in values):
            return None
        return [int(n) for n in values[: self.layers]]


def shape_from_gguf_metadata(metadata: Mapping[str, object], weights_bytes: float | None) -> ModelShape:
    """What the dimensions alone tell. Whatever is missing or senseless is left absent."""
    model = _Dimensions(metadata)
    shape = ModelShape(weights_bytes=weights_bytes or None, layers=model.layers or None)
    experts, used = model.get("expert_count") or 1, model.get("expert_used_count")
    if experts > 1:
        shape.expert_share = min(used or 1, experts) / experts
    heads = _kv_heads(model)
    if not heads:
        return shape
    windows = _windows(model)
    groups: Counter[tuple[int, int, int | None]] = Counter()
    own_caches = max(0, model.layers - (model.get("attention.shared_kv_layers") or 0))
    for layer, count in enumerate(heads[:own_caches]):
        if count:
            window = windows[layer] if windows else None
            entry = _cache_entry(model, count, sliding=window is not None)
            if entry is None:
                return shape
            groups[(*entry, window)] += 1
    shape.cache_layers.extend(
        CacheLayers(count=count, key_elements=keys, value_elements=values, window_tokens=window)
        for (keys, values, window), count in groups.items()
    )
    if state_bytes := heads.count(0) * _state_bytes(model):
        shape.state_bytes = state_bytes
    shape.known_architecture = model.family in _KNOWN and windows is not None and bool(groups)
    return shape


def shape_from_tensors(metadata: Mapping[str, object], tensors: Sequence[Tensor]) -> ModelShape:
    shape = shape_from_gguf_metadata(metadata, sum(tensor.size_bytes for tensor in tensors))
    layers = _Dimensions(metadata).layers or MAX_LAYERS
    # A tied embedding doubles as the output matrix, and is then read whole for every token.
    tied = not any(_OUTPUT.search(tensor.name) for tensor in tensors)
    unread = experts = 0
    for tensor in tensors:
        layer = _LAYER.search(tensor.name)
        is_draft = layer is not None and int(layer[1]) >= layers
        if is_draft or _SIDE_TENSORS.search(tensor.name) or (not tied and _EMBEDDING.search(tensor.name)):
            unread += tensor.size_bytes
        elif _EXPERTS.search(tensor.name):
            experts += tensor.size_bytes
    shape.unread_bytes = unread
    if experts:
        shape.expert_bytes = experts
    return shape


def _kv_heads(model: _Dimensions) -> list[int] | None:
    """By layer; 0 marks a recurrent layer."""
    key = "attention.head_count_kv"
    heads = model.by_layer(key if key in model.values else "attention.head_count")
    interval = model.get("full_attention_interval")
    if heads and interval:
        return [count if (layer + 1) % interval == 0 else 0 for layer, count in enumerate(heads)]
    if heads and all(heads) and model.family.startswith(("qwen35", "qwen3next")):
        return None  # a hybrid that does not say which layers attend
    return heads


def _windows(model: _Dimensions) -> list[int | None] | None:
    """By layer; None as a whole when there is a window and no telling which layers have it."""
    window = model.get("attention.sliding_window")
    if window is None and model.family in _SLIDING_PERIODS:
        return None
    if window is None or window >= (model.get("context_length") or 2**31):
        return [None] * model.layers
    key = "attention.sliding_window_pattern"
    if isinstance(model.values.get(key), list) and (flags := model.by_layer(key)):
        return [window if slides else None for slides in flags]
    if period := model.get(key) or _SLIDING_PERIODS.get(model.family):
        return [window if (layer + 1) % period else None for layer in range(model.layers)]
    return None


def _cache_entry(model: _Dimensions, heads: int, *, sliding: bool) -> tuple[int, int] | None:
    """The numbers that one layer stores for one token, as keys and as values."""
    if rank := model.get("attention.kv_lora_rank"):
        return rank + (model.get("rope.dimension_count") or 0), 0
    query_heads = max(model.by_layer("attention.head_count") or [0])
    default = (model.get("embedding_length") or 0) // query_heads if query_heads else 0
    keys = model.get("attention.key_length") or default
    values = model.get("attention.value_length") or keys
    if sliding:
        keys = model.get("attention.key_length_swa") or keys
        values = model.get("attention.value_length_swa") or values
    return (heads * keys, heads * values) if whole(heads * keys) and whole(heads * values) else None


def _state_bytes(model: _Dimensions) -> int:
    """One state-space or delta-net layer: its convolution window and its matrix, both kept in f32."""
    inner, state = model.get("ssm.inner_size") or 0, model.get("ssm.state_size") or 0
    channels = inner + 2 * (model.get("ssm.group_count") or 0) * state
    return 4 * (((model.get("ssm.conv_kernel") or 1) - 1) * channels + inner * state)
