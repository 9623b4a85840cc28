"""What we work out from a model's file, against what llama.cpp does with it."""

import re
import subprocess
import sys

import pytest

from ctxcert_agent.model.files import read_model
from ctxcert_aggregator.judge.physics import kv_bytes, kv_element_bytes


@pytest.mark.parametrize(("tokens", "keys", "values"), [(4096, "f16", "f16"), (8192, "q8_0", "q4_0")])
def test_the_kv_estimate_is_within_5_percent_of_what_llama_cpp_allocates(tokens, keys, values, model):
    command = [sys.executable, "-m", "ctxcert_cli.demo.engine", "--model", model, "--verbose"]
    options = ["--ctx-size", str(tokens), "--cache-type-k", keys, "--cache-type-v", values]
    log = subprocess.run([*command, *options], input="", capture_output=True, text=True, errors="replace").stderr

    allocated_mib = float(re.findall(r"KV buffer size = +([\d.]+) MiB", log)[-1])

    estimate = kv_bytes(read_model(model).shape, tokens, kv_element_bytes(f"{keys}/{values}"))
    assert estimate / 2**20 == pytest.approx(allocated_mib, rel=0.05)
