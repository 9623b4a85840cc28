"""Time reading the header of a 100 GB model with a 150,000-token vocabulary, against the gguf package.

Needs the `demo` extra. The weights are a hole in the file, so it takes no disk space.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy

from ctxcert_agent.model.files import read_model

LAYERS, TOKENS, LAYER_WEIGHTS = 80, 150_000, 625_000_000


def write_model(path: Path) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(LAYERS)
    writer.add_embedding_length(8192)
    writer.add_head_count(64)
    writer.add_head_count_kv(8)
    writer.add_token_list([f"t{n}" for n in range(TOKENS)])
    writer.add_token_merges([f"t {n}" for n in range(TOKENS)])
    for layer in range(LAYERS):
        name = f"blk.{layer}.ffn_up.weight"
        writer.add_tensor_info(name, [LAYER_WEIGHTS], numpy.dtype("float16"), 2 * LAYER_WEIGHTS)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + 32 + LAYERS * 2 * LAYER_WEIGHTS)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.gguf"
        write_model(path)
        ours, theirs = seconds(lambda: read_model(path)), seconds(lambda: gguf.GGUFReader(path))
        command = [sys.executable, "-c", "from ctxcert_cli.commands.fit import fit; fit()", str(path)]
        whole = seconds(lambda: subprocess.run(command, check=True, capture_output=True))
    print(f"header: {ours:.3f} s, {theirs / ours:.0f} times as fast as gguf.GGUFReader ({theirs:.1f} s)")
    print(f"ctxcert fit on this host, from start to exit: {whole:.2f} s")


if __name__ == "__main__":
    main()
