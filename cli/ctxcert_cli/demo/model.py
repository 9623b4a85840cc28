"""Download and convert the demo model, once."""

import fcntl
import os
import sys
from pathlib import Path

from ctxcert.errors import CannotMeasure

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAME = "smollm2-135m"
_FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]


def model_path() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "ctxcert" / f"{NAME}-q8_0.gguf"


def download() -> Path:
    """Download the model's files from Hugging Face, and return their folder."""
    from huggingface_hub import snapshot_download  # an optional extra

    try:
        return Path(snapshot_download(REPOSITORY, allow_patterns=_FILES))
    except Exception as error:  # the hub raises its HTTP library's errors as well as its own
        raise CannotMeasure(f"cannot download {REPOSITORY} from huggingface.co: {error}") from None


def demo_model() -> Path:
    """Return the model's GGUF file, making it first if it is not in the cache."""
    path = model_path()
    if path.exists():
        return path
    from ctxcert_cli.demo.convert import convert  # it needs optional extras

    partial = path.with_suffix(".partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():  # another process may have made it while we waited for the lock
                convert(download(), partial)
                partial.replace(path)
    except OSError as error:
        raise CannotMeasure(f"cannot write the demo model to {path}: {error}") from None
    return path


if __name__ == "__main__":
    try:
        print(demo_model())
    except CannotMeasure as failure:
        sys.exit(str(failure))
