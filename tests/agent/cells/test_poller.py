"""Finding the cells and the problems of one backend."""

from ctxcert.v1.sample_pb2 import ERROR_KIND_SETUP
from ctxcert_agent.cells.describe import find_cell
from ctxcert_agent.cells.poller import BackendPoller
from ctxcert_agent.config import CellSource, Settings
from ctxcert_agent.failure import Failure
from ctxcert_agent.target import Target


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
