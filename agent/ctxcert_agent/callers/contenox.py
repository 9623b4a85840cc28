"""A contenox installation of our own: a scratch home whose only backend is the tap."""

import json
import shutil
from pathlib import Path

from ctxcert.v1.sample_pb2 import ERROR_KIND_SETUP
from ctxcert_agent.backends.base import Route
from ctxcert_agent.callers.chain import Chain
from ctxcert_agent.callers.generations import Generation
from ctxcert_agent.failure import Failure
from ctxcert_agent.processes import child

_KEY_VARIABLE = "CTXCERT_BACKEND_KEY"


class Contenox:
    def __init__(
        self, program: Path, generation: Generation, scratch: Path, route: Route, model: str, chain: Chain
    ) -> None:
        self._program = program
        self._generation = generation
        self._route = route
        self._model = model
        self._chain = chain
        self._pristine = scratch / "pristine"
        self.home = scratch / "home"
        self._chain_file = self.home / "chain.json"
        self._env = child.environment(self.home) | route.env

    async def set_up(self, api_key: str | None) -> None:
        (self.home / ".contenox").mkdir(parents=True)  # or it adopts one from a folder above
        kind, keyed = self._route.type, ["--api-key-env", _KEY_VARIABLE] if api_key else []
        self._env |= {_KEY_VARIABLE: api_key} if api_key else {}
        url = self._route.url
        if api_key and kind == "vllm" and not self._generation.vllm_sends_key:
            message = f"contenox {self._generation.version} sends no API key to such a server; use v1.0.0, or --raw"
            raise Failure(ERROR_KIND_SETUP, message)
        backends = [["backend", "add", "measured", "--type", kind, "--url", url, *keyed]]
        if api_key and kind == "vllm":
            # contenox saves a vllm backend's key under its type, but looks for it under openai.
            holder = ["backend", "add", "key", "--type", "openai", "--url", f"{url}/v1", *keyed]
            backends = [holder, ["backend", "remove", "key"], *backends]
        for arguments in (
            ["config", "set", "update-check", "false"],  # first, since the check goes to the network
            *backends,
            ["config", "set", "default-provider", kind],
            ["config", "set", "default-model", self._model],
            ["config", "set", "default-think", "off"],
        ):
            await child.output_of([self._program, *arguments], self.home, self._env)
        shutil.copytree(self.home, self._pristine)

    def reset(self, stable: str, output_tokens: int) -> None:
        """A home without history, which contenox would send along, and a chain for this stable context."""
        shutil.rmtree(self.home)
        shutil.copytree(self._pristine, self.home)
        self._chain_file.write_text(json.dumps(self._chain.carrying(stable, self._model, output_tokens)))

    async def start_acp(self) -> child.Child:
        if self._route.type == "vllm" and not self._generation.streams_default_model:
            # The chain names the model itself, so another default costs nothing and brings streaming back.
            await child.output_of([self._program, "config", "set", "default-model", "none"], self.home, self._env)
        env = self._env | {"CONTENOX_ACP_CHAIN_PATH": str(self._chain_file)}
        return await child.start([self._program, "acp"], self.home, env, talk=True)

    async def start_one_shot(self, text: str) -> child.Child:
        command = [word.format(chain=self._chain_file) for word in self._generation.one_shot]
        return await child.start([self._program, *command, text], self.home, self._env)
