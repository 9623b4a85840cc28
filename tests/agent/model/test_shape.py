import json
import struct

import pytest

from ctxcert.errors import ConfigError
from ctxcert.facts import text_of
from ctxcert_agent.model.files import read_model
from ctxcert_agent.model.shape import shape_from_gguf_metadata
from ctxcert_aggregator.judge.physics import kv_bytes
from tests.support.models import LLAMA, MIB, MODELS, experts, metadata, window, write_gguf


def write_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_safetensors(path, sizes):
    header, offset = {"__metadata__": {"format": "pt"}}, 0
    for name, size in sizes.items():
        header[name] = {"dtype": "BF16", "shape": [size // 2], "data_offsets": [offset, offset + size]}
        offset += size
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + bytes(offset))


@pytest.mark.parametrize("form", ["gguf", "config"])
@pytest.mark.parametrize("name", MODELS)
def test_kv_bytes_of_published_models(tmp_path, name, form):
    config, keys, per_token, fixed_mib = MODELS[name]
    path = write_gguf(tmp_path / "m.gguf", keys) if form == "gguf" else write_config(tmp_path, config)

    shape = read_model(path).shape

    assert shape.known_architecture
    assert kv_bytes(shape, 8193) - kv_bytes(shape, 8192) == per_token
    # The hybrid's published state is approximate: it leaves out the convolution window.
    fixed = pytest.approx(fixed_mib * MIB, rel=0.05 if name == "Qwen3.5-27B" else 0)
    assert kv_bytes(shape, 8192) - 8192 * per_token == fixed


@pytest.mark.parametrize(
    "keys",
    [
        metadata("novel", 32, 32, 8, 4096),
        metadata("phi3", 32, 32, 8, 4096, more=window(2047)),  # which layers slide?
        metadata("gemma3", 34, 8, 4, 2560, 256),  # the window is missing
        metadata("qwen35", 64, 24, 4, 5120, 256),  # the interval is missing
        LLAMA | {"llama.attention.head_count_kv": None},  # Ollama blanks arrays
        LLAMA | {"llama.block_count": 2**30},
        LLAMA | {"llama.block_count": "32"},
        LLAMA | {"llama.attention.key_length": 2**31 - 1},
        LLAMA | {"llama.attention.head_count": 0},
        {},
    ],
)
def test_what_cannot_be_worked_out_is_not_a_known_architecture(keys):
    shape = shape_from_gguf_metadata(keys, 5e9)

    assert not shape.known_architecture
    assert shape.weights_bytes == 5e9


def test_heads_and_windows_may_differ_by_layer():
    more = window(10) | {"attention.sliding_window_pattern": [True, False, False]}

    shape = shape_from_gguf_metadata(metadata("llama", 3, 8, [2, 0, 4], 512, more=more), None)

    assert kv_bytes(shape, 100) == (2 * 10 + 4 * 100) * 64 * 2 * 2


def test_only_what_a_token_needs_is_streamed(tmp_path):
    keys = metadata("glm4moe", 3, 8, 2, 512, more=experts(2, 8) | {"nextn_predict_layers": 1})
    tensors = [
        ("token_embd.weight", 32), ("v.blk.0.attn_q.weight", 64), ("blk.2.ffn_up_exps.weight", 128),
        ("blk.1.ffn_up_exps.weight", 256), ("blk.1.ffn_up_shexp.weight", 512),
        ("blk.1.attn_output.weight", 1024),
    ]  # fmt: skip

    tied = read_model(write_gguf(tmp_path / "a.gguf", keys, tensors)).shape
    untied = read_model(write_gguf(tmp_path / "b.gguf", keys, [*tensors, ("output.weight", 32)])).shape

    assert (tied.unread_bytes, untied.unread_bytes) == (64 + 128, 32 + 64 + 128)
    assert (tied.expert_bytes, tied.expert_share, tied.cache_layers[0].count) == (256, 0.25, 2)


def test_a_folder_s_index_decides_which_files_are_the_weights(tmp_path):
    write_config(tmp_path, MODELS["Qwen3-30B-A3B"][0] | {"quantization_config": {"quant_method": "awq", "bits": 4}})
    write_safetensors(tmp_path / "a.safetensors", {"model.embed_tokens.weight": 10, "lm_head.weight": 20})
    write_safetensors(tmp_path / "b.safetensors", {"model.layers.0.mlp.experts.3.up_proj.weight": 40})
    write_safetensors(tmp_path / "consolidated.safetensors", {"all": 70})
    index = {"weight_map": {"x": "b.safetensors", "y": "a.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))

    model = read_model(tmp_path / "config.json")

    assert [file.name for file in model.files] == ["a.safetensors", "b.safetensors"]
    assert (model.shape.weights_bytes, model.shape.unread_bytes, model.shape.expert_bytes) == (70, 10, 40)
    assert text_of(model.facts, "quantization") == "awq 4-bit"

    (tmp_path / "b.safetensors").write_bytes((tmp_path / "b.safetensors").read_bytes()[:-1])
    with pytest.raises(ConfigError, match="truncated"):
        read_model(tmp_path)
    (tmp_path / "b.safetensors").unlink()
    with pytest.raises(ConfigError, match=r"lacks 'b\.safetensors'"):
        read_model(tmp_path)


def test_a_config_alone_gives_an_estimate_of_the_weights(tmp_path):
    more = {
        "vocab_size": 128256,
        "intermediate_size": 14336,
        "torch_dtype": "bfloat16",
        "tie_word_embeddings": False,
    }

    model = read_model(write_config(tmp_path, MODELS["Llama-3.1-8B"][0] | more))

    assert model.shape.weights_bytes == pytest.approx(8.03e9 * 2, rel=0.001)
    assert model.files == []


@pytest.mark.parametrize("text", ["", "[]", "{}", "[" * 100_000, '{"model_type": 1}'], ids=range(5))
def test_a_bad_config_is_refused(tmp_path, text):
    (tmp_path / "config.json").write_text(text)

    with pytest.raises(ConfigError, match=r"config\.json"):
        read_model(tmp_path)
