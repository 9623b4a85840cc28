"""The dimensions of published models, as their config.json and their GGUF headers give them."""

import struct

MIB = 2**20


def config(family, layers, heads, kv_heads, hidden, head_dim=None, **more):
    sizes = {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return {"model_type": family, "hidden_size": hidden, "head_dim": head_dim} | sizes | more


def metadata(architecture, layers, heads, kv_heads, hidden, head_dim=None, more=()):
    values = {
        "block_count": layers,
        "embedding_length": hidden,
        "context_length": 131072,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
    }
    if head_dim:
        values |= {"attention.key_length": head_dim, "attention.value_length": head_dim}
    prefixed = {f"{architecture}.{key}": value for key, value in (values | dict(more)).items()}
    return {"general.architecture": architecture} | prefixed


def experts(used, count):
    return {"expert_used_count": used, "expert_count": count}


def window(tokens):
    return {"attention.sliding_window": tokens}


_LATENT = {"attention.kv_lora_rank": 512, "rope.dimension_count": 64}
_HF_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}

# Name: config, GGUF metadata, KV bytes a token at f16, fixed MiB.
# fmt: off
MODELS = {
    "Llama-3.1-8B": (config("llama", 32, 32, 8, 4096), metadata("llama", 32, 32, 8, 4096), 131_072, 0),
    "Qwen2.5-1.5B": (
        config("qwen2", 28, 12, 2, 1536, sliding_window=4096, use_sliding_window=False),
        metadata("qwen2", 28, 12, 2, 1536), 28_672, 0,
    ),
    "Qwen3-8B": (config("qwen3", 36, 32, 8, 4096, 128), metadata("qwen3", 36, 32, 8, 4096, 128), 147_456, 0),
    "Qwen3-30B-A3B": (
        config("qwen3_moe", 48, 32, 4, 2048, 128, num_experts=128, num_experts_per_tok=8),
        metadata("qwen3moe", 48, 32, 4, 2048, 128, experts(8, 128)), 98_304, 0,
    ),
    "gpt-oss-20b": (
        config("gpt_oss", 24, 64, 8, 2880, 64, sliding_window=128, num_local_experts=32,
               num_experts_per_tok=4, layer_types=["sliding_attention", "full_attention"] * 12),
        metadata("gpt-oss", 24, 64, 8, 2880, 64, window(128) | experts(4, 32)), 24_576, 3,
    ),
    "Gemma-3-4B": (
        {"model_type": "gemma3", "text_config": {
            "model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024,
        }},
        metadata("gemma3", 34, 8, 4, 2560, 256, window(1024)), 20_480, 116,
    ),
    "Gemma-3-27B": (
        {"model_type": "gemma3", "text_config": config(
            "gemma3_text", 62, 32, 16, 5376, 128, sliding_window=1024,
        )},
        metadata("gemma3", 62, 32, 16, 5376, 128, window(1024)), 81_920, 416,
    ),
    "DeepSeek-V2-Lite": (
        config("deepseek_v2", 27, 16, 16, 2048, n_routed_experts=64, num_experts_per_tok=6, **_HF_LATENT),
        metadata("deepseek2", 27, 16, 16, 2048, 192, _LATENT | experts(6, 64)), 31_104, 0,
    ),
    "DeepSeek-V3": (
        config("deepseek_v3", 61, 128, 128, 7168, n_routed_experts=256, num_experts_per_tok=8, **_HF_LATENT),
        metadata("deepseek2", 61, 128, 1, 7168, 576, _LATENT | experts(8, 256)), 70_272, 0,
    ),
    "Qwen3.5-27B": (
        {"model_type": "qwen3_5", "text_config": config(
            "qwen3_5_text", 64, 24, 4, 5120, 256,
            layer_types=(["linear_attention"] * 3 + ["full_attention"]) * 16,
            linear_conv_kernel_dim=4, linear_key_head_dim=128, linear_num_key_heads=16,
            linear_value_head_dim=128, linear_num_value_heads=48,
        )},
        metadata("qwen35", 64, 24, 4, 5120, 256, {
            "full_attention_interval": 4, "ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 16,
            "ssm.inner_size": 6144,
        }), 65_536, 144,
    ),
}
# fmt: on
LLAMA = MODELS["Llama-3.1-8B"][1]


def string(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _typed(value):
    if isinstance(value, list):
        items = [_typed(item) for item in value]
        return 9, struct.pack("<IQ", items[0][0], len(items)) + b"".join(data for _, data in items)
    if isinstance(value, str):
        return 8, string(value)
    kind, code = {bool: (7, "?"), int: (11, "q"), float: (12, "d")}[type(value)]
    return kind, struct.pack("<" + code, value)


def write_gguf(path, keys, tensors=(("blk.0.attn_q.weight", 64),), kind=1):
    """Tensors are names with sizes in bytes, F16 by default. Their data is a hole in the file."""
    parts = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(keys))]
    for key, value in keys.items():
        value_kind, data = _typed(value)
        parts += [string(key), struct.pack("<I", value_kind), data]
    offset = 0
    for name, size in tensors:
        parts += [string(name), struct.pack("<IQIQ", 1, int(size) // 2, kind, offset)]
        offset += int(size)
    header = b"".join(parts)
    with path.open("wb") as file:
        file.write(header)
        file.truncate(len(header) + -len(header) % 32 + offset)
    return path
