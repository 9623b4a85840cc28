"""What a worker is told: the aggregator's run, and what only the agent's own config may name."""

import json
from dataclasses import dataclass
from pathlib import Path

from google.protobuf import json_format

from ctxcert.v1.cell_pb2 import Cell
from ctxcert.v1.run_pb2 import Run
from ctxcert_agent.config import Target


@dataclass(frozen=True)
class Assignment:
    run: Run
    cell: Cell
    target: Target
    pids: list[int]  # of the backend
    cache_dir: Path
    scratch: Path

    def to_line(self) -> bytes:
        fields = [
            json_format.MessageToDict(self.run),
            json_format.MessageToDict(self.cell),
            self.target.model_dump_json(),
            self.pids,
            str(self.cache_dir),
            str(self.scratch),
        ]
        return json.dumps(fields).encode() + b"\n"

    @staticmethod
    def from_line(line: bytes) -> "Assignment":
        run, cell, target, pids, cache_dir, scratch = json.loads(line)
        return Assignment(
            json_format.ParseDict(run, Run()),
            json_format.ParseDict(cell, Cell()),
            Target.model_validate_json(target),
            pids,
            Path(cache_dir),
            Path(scratch),
        )
