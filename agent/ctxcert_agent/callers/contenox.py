"""A contenox installation of our own: a scratch home whose only backend is the tap."""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path

from ctxcert.v1.sample_pb2 import ERROR_KIND_SETUP
from ctxcert_agent.backends.base import Route
from ctxcert_agent.callers import child
from ctxcert_agent.callers.chain import chain_for
from ctxcert_agent.failure import Failure


def _environment(home: Path) -> dict[str, str]:
    """Next to nothing is inherited: the operator's keys, proxies and CONTENOX_ settings stay out."""
    return {"HOME": str(home), "PATH": os.environ.get("PATH", os.defpath), "NO_COLOR": "1"}


async def read_version(program: Path) -> str:
    with tempfile.TemporaryDirectory(prefix="ctxcert-") as home:
        output = await child.output_of([program, "version"], Path(home), _environment(Path(home)))
    match = re.search(r"contenox version (\S+)", output)
    if not match:
        raise Failure(ERROR_KIND_SETUP, f"{program} is not contenox: `version` printed {output[:80]!r}")
    return match[1]


class Contenox:
    def __init__(self, program: Path, scratch: Path, route: Route, model: str) -> None:
        self._program = program
        self._route = route
        self._model = model
        self._pristine = scratch / "pristine"
        self.home = scratch / "home"
        self.chain_file = self.home / "chain.json"

    async def set_up(self) -> None:
        (self.home / ".contenox").mkdir(parents=True)  # or it adopts one from a folder above
        for arguments in (
            ["config", "set", "update-check", "false"],  # first, since the check goes to the network
            ["backend", "add", "measured", "--type", self._route.type, "--url", self._route.url],
            ["config", "set", "default-provider", self._route.type],
            ["config", "set", "default-model", self._model],
            ["config", "set", "default-think", "off"],
        ):
            await child.output_of([self._program, *arguments], self.home, self._environment())
        shutil.copytree(self.home, self._pristine)

    def reset(self, stable: str, output_tokens: int) -> None:
        """A home without history, which contenox would send along, and a chain for this stable context."""
        shutil.rmtree(self.home)
        shutil.copytree(self._pristine, self.home)
        self.chain_file.write_text(json.dumps(chain_for(stable, self._model, output_tokens)))

    async def start_acp(self) -> child.Child:
        env = self._environment() | {"CONTENOX_ACP_CHAIN_PATH": str(self.chain_file)}
        return await child.start([self._program, "acp"], self.home, env, talk=True)

    async def start_one_shot(self, text: str) -> child.Child:
        argv: list[str | Path] = [self._program, "chat", "--chain", self.chain_file, "--", text]
        return await child.start(argv, self.home, self._environment())

    def _environment(self) -> dict[str, str]:
        return _environment(self.home) | self._route.env
