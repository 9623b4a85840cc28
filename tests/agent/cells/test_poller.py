"""Finding the cells and the problems of one backend."""

import pytest

from ctxcert.v1.sample_pb2 import ERROR_KIND_SETUP
from ctxcert_agent.backends.http import HttpBackend
from ctxcert_agent.cells.describe import find_cell
from ctxcert_agent.cells.poller import BackendPoller
from ctxcert_agent.config import CellSource, Settings
from ctxcert_agent.failure import Failure
from ctxcert_agent.target import Target
from tests.agent.cells.folders import gguf


async def test_discovery_follows_the_patterns_and_loads_nothing(folder, scripted):
    backend = scripted(dialect="ollama", models=("qwen:8b", "qwen-embed:1b", "llama:8b"))
    poller = BackendPoller(CellSource(Target(backend.url), ("qwen*",), ("*embed*",)), Settings(folder, [], {}))

    await poller.check()

    assert [found.target.model for found in poller.found.values()] == ["qwen:8b"]
    assert (backend.loaded, backend.turns) == (False, [])


async def test_a_problem_with_one_model_names_it_in_the_field_and_in_the_message(folder, scripted, monkeypatch):
    async def find_all_but_b(target, *rest):
        if target.model == "b":
            raise Failure(ERROR_KIND_SETUP, "a wrong key")
        return await find_cell(target, *rest)

    monkeypatch.setattr("ctxcert_agent.cells.poller.find_cell", find_all_but_b)
    backend = scripted(dialect="ollama", models=("a", "b"))
    poller = BackendPoller(CellSource(Target(backend.url)), Settings(folder, [], {}))

    await poller.check()

    assert [(problem.model, problem.message) for problem in poller.report.problems] == [("b", "b: a wrong key")]
    assert [found.target.model for found in poller.found.values()] == ["a"]


@pytest.mark.parametrize(("dialect", "for_each"), [("ollama", 1), ("openai", 0), ("lm-studio", 0), ("llama-swap", 0)])
async def test_a_further_model_costs_at_most_one_request_and_is_the_cell_that_a_run_reads(
    folder, scripted, no_process, dialect, for_each
):
    requests = []
    for count in (2, 6):
        backend = scripted(dialect=dialect, models=tuple(f"m{number}" for number in range(count)))
        poller = BackendPoller(CellSource(Target(backend.url)), Settings(folder, [], {}))
        await poller.check()
        assert len(poller.found) == count
        requests.append(len(backend.paths))

    assert requests[1] - requests[0] == 4 * for_each
    last = list(poller.found.values())[-1]
    assert (await find_cell(last.target, folder / "cache")).cell.id == last.cell.id


async def test_nothing_is_shared_between_two_checks(folder, scripted, no_process):
    backend = scripted(dialect="ollama", models=("a", "b"))
    poller = BackendPoller(CellSource(Target(backend.url)), Settings(folder, [], {}))
    await poller.check()
    backend.script.build = "b2"
    backend.loaded = True

    await poller.check()

    seen = [(each.cell.facts["backend_version"].text, each.check.window_tokens) for each in poller.report.cells]
    assert seen == [("b2", 4096)] * 2


@pytest.mark.parametrize("dialect", ["openai", "ovms"])
async def test_a_description_lists_the_models_once(host, dialect, folder, monkeypatch):
    server = host.scripted("ovms", dialect=dialect, holds=[gguf(folder / "scripted.gguf")])
    paths = []
    fetch = HttpBackend.fetch
    monkeypatch.setattr(HttpBackend, "fetch", lambda self, path, *rest: paths.append(path) or fetch(self, path, *rest))

    found = await find_cell(Target(server.url, backend=dialect), folder)

    assert (found.pids, paths.count("/v1/models")) == ([server.pid], 1)
