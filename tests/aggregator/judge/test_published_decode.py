"""Published single-stream llama.cpp results against the bound. The CSV credits each row's source."""

import csv
from pathlib import Path

import pytest

from ctxcert.facts import known
from ctxcert.v1.cell_pb2 import Cell
from ctxcert.v1.fact_pb2 import FACT_SOURCE_CATALOGUE
from ctxcert_agent.model.gguf import Tensor
from ctxcert_agent.model.shape import shape_from_tensors
from ctxcert_aggregator.judge.physics import decode_bound
from tests.support.models import MODELS, experts, metadata, window

ROWS = list(csv.DictReader(Path(__file__).with_name("published_decode.csv").read_text().splitlines()))
# Bits a weight in the input embedding, as llama.cpp quantises it for each kind of file.
EMBEDDING_BITS = {"F16": 16, "Q8_0": 8.5, "MXFP4": 8.5, "Q4_0": 4.5, "Q4_K_M": 4.5}
# Metadata, weights in an untied embedding, bytes of the routed experts.
SHAPES = {
    "Llama-3-8B": (MODELS["Llama-3.1-8B"][1], 128256 * 4096, 0),
    "Llama-3-70B": (metadata("llama", 80, 64, 8, 8192), 128256 * 8192, 0),
    "Llama-2-7B": (metadata("llama", 32, 32, 32, 4096), 32000 * 4096, 0),
    "Qwen2.5-Coder-7B": (metadata("qwen2", 28, 28, 4, 3584), 152064 * 3584, 0),
    "Gemma-3-4B": (MODELS["Gemma-3-4B"][1], 0, 0),
    "Qwen3-Coder-30B-A3B": (MODELS["Qwen3-30B-A3B"][1], 151936 * 2048, 48 * 128 * 3 * 2048 * 768 * 34 // 32),
    "gpt-oss-20b": (MODELS["gpt-oss-20b"][1], 201088 * 2880, 24 * 32 * 3 * 2880 * 2880 * 17 // 32),
    "gpt-oss-120b": (
        metadata("gpt-oss", 36, 64, 8, 2880, 64, window(128) | experts(4, 128)),
        201088 * 2880,
        36 * 128 * 3 * 2880 * 2880 * 17 // 32,
    ),
}


def share_of_bound(row):
    keys, embedding_weights, expert_bytes = SHAPES[row["model"]]
    embedding_bytes = int(embedding_weights * EMBEDDING_BITS[row["quant"]] / 8)
    rest = int(float(row["model_size_gib"]) * 2**30) - embedding_bytes - expert_bytes
    sizes = {
        "token_embd.weight": embedding_bytes,
        "blk.0.ffn_up_exps.weight": expert_bytes,
        "output.weight": rest,
    }
    facts = known(
        FACT_SOURCE_CATALOGUE,
        device_kind="gpu",
        accelerator_count=int(row["device_count"]),
        memory_bandwidth_gb_s=float(row["bandwidth_gb_s"]),
        kv_precision="f16",
        speculative="off",
    )
    shape = shape_from_tensors(keys, [Tensor(name, None, size) for name, size in sizes.items()])
    bound = decode_bound(Cell(facts=facts, shape=shape), int(row["depth_tokens"]) + int(row["generated_tokens"]) // 2)
    assert bound.binding
    return float(row["measured_tok_s"]) * bound.ms_per_token / 1000


@pytest.mark.parametrize("row", ROWS, ids=lambda row: " ".join(list(row.values())[:7]))
def test_no_result_beats_the_bound_and_none_is_far_below_it(row):
    assert 0.3 < share_of_bound(row) < 1
