"""How the generations of contenox differ, as far as a measurement is concerned."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ctxcert.v1.sample_pb2 import ERROR_KIND_SETUP
from ctxcert_agent.failure import Failure
from ctxcert_agent.processes import child


@dataclass(frozen=True)
class Generation:
    version: str  # the one that ctxcert was run against
    one_shot: tuple[str, ...]  # the command, up to the prompt
    has_modeld: bool
    appends: str = ""  # to every system instruction, give or take the platform's name
    streams_default_model: bool = True  # on an OpenAI-compatible backend
    vllm_sends_key: bool = True


V0 = Generation(
    "v0.36.0",
    one_shot=("run", "--timeout", "24h", "--chain", "{chain}", "--input"),
    has_modeld=True,
    appends="Host: os=linux arch=amd64\n\n",
    streams_default_model=False,
    vllm_sends_key=False,
)
V1 = Generation("v1.0.0", one_shot=("chat", "--chain", "{chain}", "--"), has_modeld=False)


def generation_of(version: str, backend: str) -> Generation:
    """A version that we do not know is tried as the nearest generation. The tap shows whether that worked."""
    number = re.match(r"v?(\d+)\.", version)
    generation = V0 if (number[1] == "0" if number else backend == "modeld") else V1
    if backend == "modeld" and not generation.has_modeld:
        raise Failure(ERROR_KIND_SETUP, f"contenox {version} cannot use modeld; pass --contenox with a v0.36, or --raw")
    return generation


async def read_version(program: Path) -> str:
    with tempfile.TemporaryDirectory(prefix="ctxcert-") as home:
        output = await child.output_of([program, "version"], Path(home), child.environment(Path(home)))
    match = re.search(r"contenox version (\S+)", output)
    if not match:
        raise Failure(ERROR_KIND_SETUP, f"{program} is not contenox: `version` printed {output[:80]!r}")
    return match[1]
