"""OpenVINO Model Server, which has OpenAI's routes under /v3."""

import asyncio

from ctxcert.facts import known
from ctxcert.v1.fact_pb2 import FACT_SOURCE_BACKEND
from ctxcert_agent.backends import evidence
from ctxcert_agent.backends.base import Description
from ctxcert_agent.backends.openai import OpenAI, add_unknown_program
from ctxcert_agent.backends.server_files import Unsettled, text_at_start
from ctxcert_agent.backends.settings import short_digest
from ctxcert_agent.cache import Cache
from ctxcert_agent.processes.local import LocalProcess
from ctxcert_agent.wire.loose_json import number_at, text_at


class Ovms(OpenAI):
    name = "ovms"
    usual_api = "/v3"
    usual_port = 8000
    how_to_widen = "raise the model's cache_size, or max_prompt_len on an NPU"

    async def recognise(self) -> bool:
        return await self.lists_models_of("OVMS")

    def is_server(self, process: LocalProcess) -> bool:
        return process.runs("ovms")

    async def describe(self) -> Description:
        entry, served = await self.entry_and_models()
        facts = known(
            FACT_SOURCE_BACKEND,
            model_name=self.model,
            backend_version=text_at(await self.ask_if_offered("/v2"), "version"),
            window_tokens=number_at(entry, "max_model_len"),
        )
        description = Description(facts)
        if process := await self.server_process():
            await asyncio.to_thread(_add_process, description, process, self.model, served, self.seen_before)
        return description


def _add_process(
    description: Description, process: LocalProcess, model: str, served: list[str], seen_before: Cache
) -> None:
    repository = process.flag("--model-repository-path")
    source = process.flag("--source-model")
    name = f"{repository}/{source}" if repository and source else process.flag("--model-path")
    folder = process.file(name) if name else evidence.weights_of(process, model, served)
    add_unknown_program(description, process, folder)
    if source:  # it fetches the model and writes its graph as it starts, from flags that are in the settings already
        description.weights_downloaded = True
    elif folder and process.file(graph := process.name_of(folder / "graph.pbtxt")):
        try:
            settings = short_digest(text_at_start(process, graph, seen_before))
        except Unsettled as problem:
            description.notes.append(str(problem))
            description.weights = None
        else:
            description.facts["backend_settings"].text += f"; graph.pbtxt {settings}"
