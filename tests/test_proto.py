"""The proto files are documented, and the committed stubs match them."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support.tools import need

ROOT = Path(__file__).parent.parent
STUBS = ROOT / "shared" / "ctxcert" / "v1"


def test_the_committed_stubs_are_current(tmp_path):
    subprocess.run([sys.executable, ROOT / "tools" / "generate_stubs.py", "python", tmp_path], check=True)

    def stubs(folder):
        return {path.name: path.read_text() for path in folder.glob("*_pb2*.py*")}

    assert stubs(STUBS) == stubs(tmp_path / "ctxcert" / "v1"), "run make stubs"


def test_the_committed_go_stubs_are_current(tmp_path):
    need("go")
    subprocess.run([sys.executable, ROOT / "tools" / "generate_stubs.py", "go", tmp_path], check=True)

    def stubs(module):
        return {path.name: path.read_text() for path in module.glob("ctxcertpb/*.go")}

    assert stubs(ROOT / "clients" / "go") == stubs(tmp_path) != {}, "run make stubs"


@pytest.mark.parametrize("path", sorted((ROOT / "proto").rglob("*.proto")), ids=lambda path: path.name)
def test_everything_in_the_proto_is_documented(path):
    lines = [line.strip() for line in path.read_text().splitlines()]
    declaration = re.compile(r"(message|enum|service|rpc|oneof) .*|[^/].* = \d+;")

    assert [
        line for i, line in enumerate(lines) if declaration.fullmatch(line) and not lines[i - 1].startswith("//")
    ] == []


def test_the_version_floors_are_those_that_the_stubs_demand():
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    protobuf = re.search(r"Protobuf Python Version: (\S+)", (STUBS / "cell_pb2.py").read_text())[1]
    grpcio = re.search(r"GRPC_GENERATED_VERSION = '(.+)'", (STUBS / "agent_service_pb2_grpc.py").read_text())[1]

    assert {f"protobuf>={protobuf}", f"grpcio>={grpcio}"} <= set(required)
