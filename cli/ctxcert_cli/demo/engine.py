"""llama.cpp's server from the xllamacpp wheel, as a child process.

It prints its address when the model is loaded and exits when its standard input closes. The flags are
spelled as llama-server spells them, so the agent reads its settings as it would read the real program's.
"""

import argparse
import os
import sys


def _parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--alias")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--ctx-size", type=int, required=True)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--cache-type-k", default="f16")
    parser.add_argument("--cache-type-v", default="f16")
    parser.add_argument("--n-gpu-layers", type=int, default=0)
    parser.add_argument("--no-cache-prompt", action="store_true")
    parser.add_argument("--verbose", action="store_true")
    return parser.parse_args()


def main() -> None:
    options = _parse_flags()

    import xllamacpp  # an optional extra

    params = xllamacpp.CommonParams()
    params.model.path = options.model
    if options.alias:
        params.model_alias = {options.alias}
    params.hostnames = ["127.0.0.1"]
    params.port = options.port
    params.ui = False
    params.n_ctx = options.ctx_size
    params.n_parallel = 1
    params.n_gpu_layers = options.n_gpu_layers
    params.cpuparams.n_threads = options.threads
    params.cpuparams_batch.n_threads = options.threads
    params.cache_type_k = xllamacpp.ggml_type[f"GGML_TYPE_{options.cache_type_k.upper()}"]
    params.cache_type_v = xllamacpp.ggml_type[f"GGML_TYPE_{options.cache_type_v.upper()}"]
    params.cache_prompt = not options.no_cache_prompt
    params.cache_ram_mib = 256
    params.verbosity = 4 if options.verbose else 1
    server = xllamacpp.Server(params)
    print(server.listening_address, flush=True)
    sys.stdin.buffer.read()
    os._exit(0)  # the server's threads may be in mid-turn, and nothing needs saving


if __name__ == "__main__":
    main()
