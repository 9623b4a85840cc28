"""A model's shape from its dimensions, named as GGUF names them, and from its list of tensors."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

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


def as_dimension(value: object) -> int | None:
    """Return the value if it can be a dimension: a whole number above 0 that is not absurdly large."""
    return value if type(value) is int and 0 < value < 2**31 else None


class _LayerCache(NamedTuple):
    """How many numbers one layer stores for one token, and for how many tokens."""

    key_elements: int
    value_elements: int
    window_tokens: int | None  # None for a layer that keeps all tokens


class _Dimensions:
    """A model's metadata, by the keys that follow its architecture's name."""

    def __init__(self, metadata: Mapping[str, object]) -> None:
        architecture = str(metadata.get("general.architecture"))
        self.family = re.sub(r"[-_.]", "", architecture).removesuffix("text")
        prefix = architecture + "."
        self.values = {key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)}
        # Multi-token prediction layers are counted as blocks, but plain decoding never runs them.
        layers = (self.get("block_count") or 0) - (self.get("nextn_predict_layers") or 0)
        self.layers = layers if 0 < layers <= MAX_LAYERS else 0

    def get(self, key: str) -> int | None:
        return as_dimension(self.values.get(key))

    def by_layer(self, key: str) -> list[int] | None:
        """Return one number for each layer, from a list or from a single value. None if that makes no sense."""
        value = self.values.get(key)
        numbers: list[Any] = value if isinstance(value, list) else [value] * self.layers
        if len(numbers) < self.layers:
            return None
        if not all(isinstance(number, int) and 0 <= number < 2**16 for number in numbers):
            return None
        return [int(number) for number in numbers[: self.layers]]


def shape_from_gguf_metadata(metadata: Mapping[str, object], weights_bytes: float | None) -> ModelShape:
    """Return the shape as far as the dimensions alone tell it. Whatever is missing or senseless is left absent."""
    model = _Dimensions(metadata)
    shape = ModelShape(weights_bytes=weights_bytes or None, layers=model.layers or None)
    experts = model.get("expert_count") or 1
    if experts > 1:
        used_experts = model.get("expert_used_count") or 1
        shape.expert_share = min(used_experts, experts) / experts
    heads = _kv_heads(model)
    if not heads:
        return shape
    windows = _windows(model)
    caches = _layer_caches(model, heads, windows)
    if caches is None:
        return shape
    for cache, count in Counter(caches).items():
        shape.cache_layers.append(CacheLayers(count=count, **cache._asdict()))
    recurrent_layers = heads.count(0)
    if state_bytes := recurrent_layers * _state_bytes(model):
        shape.state_bytes = state_bytes
    shape.known_architecture = model.family in _KNOWN and windows is not None and bool(caches)
    return shape


def shape_from_tensors(metadata: Mapping[str, object], tensors: Sequence[Tensor]) -> ModelShape:
    """Return the shape, with the bytes that decoding a token does not read and the bytes that are in experts."""
    shape = shape_from_gguf_metadata(metadata, sum(tensor.size_bytes for tensor in tensors))
    layers = _Dimensions(metadata).layers or MAX_LAYERS
    has_output_matrix = any(_OUTPUT.search(tensor.name) for tensor in tensors)
    unread_bytes = 0
    expert_bytes = 0
    for tensor in tensors:
        if _is_unread(tensor.name, layers, has_output_matrix=has_output_matrix):
            unread_bytes += tensor.size_bytes
        elif _EXPERTS.search(tensor.name):
            expert_bytes += tensor.size_bytes
    shape.unread_bytes = unread_bytes
    if expert_bytes:
        shape.expert_bytes = expert_bytes
    return shape


def _is_unread(name: str, layers: int, *, has_output_matrix: bool) -> bool:
    """Return whether decoding a token leaves the tensor with this name unread, or reads only one row of it."""
    layer = _LAYER.search(name)
    is_draft_layer = layer is not None and int(layer[1]) >= layers
    if is_draft_layer or _SIDE_TENSORS.search(name):
        return True
    # Without an output matrix the embedding is used as one, and is then read whole for every token.
    return has_output_matrix and _EMBEDDING.search(name) is not None


def _kv_heads(model: _Dimensions) -> list[int] | None:
    """Return each layer's number of key-value heads, if the metadata tells. 0 marks a recurrent layer."""
    key = "attention.head_count_kv"
    heads = model.by_layer(key if key in model.values else "attention.head_count")
    interval = model.get("full_attention_interval")
    if heads and interval:
        return [count if (layer + 1) % interval == 0 else 0 for layer, count in enumerate(heads)]
    if heads and all(heads) and model.family.startswith(("qwen35", "qwen3next")):
        return None  # a hybrid that does not say which layers attend
    return heads


def _windows(model: _Dimensions) -> list[int | None] | None:
    """Return each layer's sliding window, with None for a layer that keeps all tokens.

    The result as a whole is None when some layers slide, and the metadata does not say which or how far.
    """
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


def _layer_caches(model: _Dimensions, heads: list[int], windows: list[int | None] | None) -> list[_LayerCache] | None:
    """Return the cache of each layer that has one of its own, or None if one of them cannot be sized."""
    unshared_layers = max(0, model.layers - (model.get("attention.shared_kv_layers") or 0))
    caches = []
    for layer, head_count in enumerate(heads[:unshared_layers]):
        if head_count == 0:
            continue
        cache = _layer_cache(model, head_count, windows[layer] if windows else None)
        if cache is None:
            return None
        caches.append(cache)
    return caches


def _layer_cache(model: _Dimensions, head_count: int, window_tokens: int | None) -> _LayerCache | None:
    if rank := model.get("attention.kv_lora_rank"):  # latent attention keeps one vector for keys and values
        latent_elements = rank + (model.get("rope.dimension_count") or 0)
        return _LayerCache(key_elements=latent_elements, value_elements=0, window_tokens=window_tokens)
    key_length = model.get("attention.key_length") or _default_head_size(model)
    value_length = model.get("attention.value_length") or key_length
    if window_tokens is not None:
        key_length = model.get("attention.key_length_swa") or key_length
        value_length = model.get("attention.value_length_swa") or value_length
    key_elements = as_dimension(head_count * key_length)
    value_elements = as_dimension(head_count * value_length)
    if key_elements is None or value_elements is None:
        return None
    return _LayerCache(key_elements, value_elements, window_tokens)


def _default_head_size(model: _Dimensions) -> int:
    """Return the embedding's length divided among the query heads, or 0 if either is unknown."""
    query_heads = max(model.by_layer("attention.head_count") or [0])
    if query_heads == 0:
        return 0
    return (model.get("embedding_length") or 0) // query_heads


def _state_bytes(model: _Dimensions) -> int:
    """Return the size of one state-space or delta-net layer: its convolution window and its matrix, both in f32."""
    inner_size = model.get("ssm.inner_size") or 0
    state_size = model.get("ssm.state_size") or 0
    groups = model.get("ssm.group_count") or 0
    kernel = model.get("ssm.conv_kernel") or 1
    channels = inner_size + 2 * groups * state_size
    convolution_values = (kernel - 1) * channels
    matrix_values = inner_size * state_size
    return 4 * (convolution_values + matrix_values)
