"""Generate the stubs from proto/: `generate_stubs.py python|go [FOLDER]`."""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
GO_MODULE = ROOT / "clients" / "go"


def protoc(*arguments: str | Path) -> None:
    command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'proto'}", *arguments]
    subprocess.run(command, check=True)


def generate_python(out: Path = ROOT / "shared") -> None:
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


def generate_go(out: Path = GO_MODULE) -> None:
    """The messages that a reader meets. The generator is the one of the protobuf version in go.mod."""
    names = ["answer", "cell", "certificate", "certificate_service", "envelope", "fact", "hardware", "policy", "record"]
    protos = [f"ctxcert/v1/{name}.proto" for name in (*names, "identity_service", "sample")]
    options = [f"--go_opt=M{name}=ctxcert.invalid/client/ctxcertpb" for name in protos]
    with tempfile.TemporaryDirectory() as scratch:
        plugin = f"{scratch}/protoc-gen-go"
        build = ["go", "build", "-o", plugin, "google.golang.org/protobuf/cmd/protoc-gen-go"]
        subprocess.run(build, cwd=GO_MODULE, check=True)
        protoc(f"--plugin={plugin}", f"--go_out={out}", "--go_opt=module=ctxcert.invalid/client", *options, *protos)


if __name__ == "__main__":
    {"python": generate_python, "go": generate_go}[sys.argv[1]](*map(Path, sys.argv[2:]))
