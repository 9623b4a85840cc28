"""Generate the Python stubs from proto/, into shared/ or into the folder given."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def protoc(*arguments: str | Path) -> None:
    command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'proto'}", *arguments]
    subprocess.run(command, check=True)


def generate(out: Path) -> None:
    plugins = Path(sys.executable).parent
    protos = sorted((ROOT / "proto").rglob("*.proto"))
    services = [path for path in protos if path.stem.endswith("_service")]
    protoc(f"--plugin={plugins}/protoc-gen-mypy", f"--python_out={out}", f"--mypy_out=quiet:{out}", *protos)
    protoc(
        f"--plugin={plugins}/protoc-gen-mypy_grpc",
        f"--grpc_python_out={out}",
        f"--mypy_grpc_out=quiet:{out}",
        *services,
    )


if __name__ == "__main__":
    generate(Path(sys.argv[1]) if len(sys.argv) > 1 else ROOT / "shared")
