"""Cells of servers on this host, with no fact declared."""

import pytest

from ctxcert_agent.backends import llama_options
from ctxcert_agent.backends.base import Description
from ctxcert_agent.backends.registry import detect
from ctxcert_agent.cells import model_side
from ctxcert_agent.processes.local import read_process
from ctxcert_agent.target import Target
from tests.agent.cells.folders import checkpoint, facts, gguf, sha256_of
from tests.support.host import in_container
from tests.support.models import MODELS, write_gguf


@pytest.fixture
def model(tmp_path):
    return gguf(tmp_path / "models" / "scripted.gguf")


@pytest.mark.parametrize("command", ["llama-server -m x", "llama serve -m x"])
@pytest.mark.long
async def test_a_container_is_described_by_its_own_files(host, cell_of, model, tmp_path, command):
    in_volume = gguf(tmp_path / "volume" / model.name, size=128)
    container = in_container({model.parent: in_volume.parent})
    server = host.scripted(f"{command} --model {model} -ctk q8_0", prefix=container, model_path=model)

    cell = await cell_of(host.publish(server))

    assert facts(cell, "model_digest", "kv_precision") == [sha256_of(in_volume), "q8_0/f16"]
    assert "accelerator_model" in cell.facts


async def test_an_unknown_server_is_known_by_the_weights_that_it_holds(host, cell_of, model):
    cell = await cell_of(host.scripted("new-engine --secret hunter2", dialect="openai", holds=[model]))

    assert facts(cell, "backend", "model_digest", "quantization") == ["openai", sha256_of(model), "F16"]
    assert "accelerator_model" in cell.facts
    assert {"backend_version", "kv_precision"} <= set(cell.unknown_facts)


@pytest.mark.parametrize("program", ["gateway", "gateway with an embedder", "gateway with torch", "litellm"])
@pytest.mark.long
async def test_a_gateway_is_not_given_this_hosts_hardware(host, cell_of, model, tmp_path, program):
    embedder = gguf(tmp_path / "embedder.gguf", **{"general.architecture": "nomic-bert"})
    torch = tmp_path / "libtorch_cpu.so"
    torch.touch()
    holds = {"gateway with an embedder": [embedder], "gateway with torch": [torch], "litellm": [model]}.get(program, [])
    command = program if holds else f"{program} --model {model}"  # as for its tokenizer

    cell = await cell_of(host.scripted(command, dialect="openai", holds=holds))

    assert facts(cell, "device_kind", "model_digest") == [None, None]
    assert any("No process on this host was found to run the model" in note for note in cell.notes)


async def test_sglang_tells_all_that_a_certificate_needs(host, cell_of, tmp_path):
    folder = checkpoint(tmp_path / "qwen")

    cell = await cell_of(host.scripted("sglang serve", dialect="sglang", model_path=folder))

    assert facts(cell, "backend", "backend_version", "window_tokens", "kv_precision") == ["sglang", "b1", 4096, "auto"]
    assert facts(cell, "quantization", "model_digest") == ["BF16", sha256_of(folder / "model.safetensors")]
    assert "accelerator_model" in cell.facts
    assert "secret" not in str(cell)


async def test_openvino_model_server_tells_its_version_and_its_files(host, cell_of, tmp_path):
    folder = checkpoint(tmp_path / "qwen")
    (folder / "model.safetensors").rename(folder / "openvino_model.bin")
    (folder / "openvino_config.json").write_text('{"dtype": "int4"}')

    cell = await cell_of(host.scripted(f"ovms --model_path {folder}", dialect="ovms"))

    assert facts(cell, "backend", "backend_version", "quantization") == ["ovms", "b1", "int4"]
    assert facts(cell, "model_digest") == [sha256_of(folder / "openvino_model.bin")]


@pytest.mark.parametrize("dialect", ["lm-studio", "llama-swap"])
@pytest.mark.long
async def test_looking_loads_no_model_and_an_unloaded_one_keeps_its_cell(scripted, cell_of, dialect):
    server = scripted(dialect=dialect)
    unseen = await cell_of(server)
    assert not server.loaded
    assert any("has not been seen loaded" in note for note in unseen.notes)

    loaded = await cell_of(server, may_load=True)
    server.loaded = False
    remembered = await cell_of(server)

    assert (facts(loaded, "window_tokens"), remembered.id, server.loaded) == ([4096], loaded.id, False)


async def test_looking_again_does_not_restart_llama_swaps_idle_limit(scripted, cell_of):
    server = scripted(dialect="llama-swap")
    await cell_of(server, may_load=True)
    server.paths.clear()

    await cell_of(server)

    assert [path for path in server.paths if path.startswith("/upstream")] == []


async def test_tabby_is_not_taken_for_llama_server(scripted, cell_of):
    routes = {
        "/props": lambda: {"default_generation_settings": {"n_ctx": 2048}, "total_slots": 1},
        "/v1/models": lambda: {"data": [{"id": "scripted", "owned_by": "tabbyAPI"}]},
    }

    cell = await cell_of(scripted(dialect="openai", more_routes=routes))

    assert facts(cell, "backend", "window_tokens") == ["openai", 2048]


async def test_a_version_route_alone_does_not_make_an_ollama(scripted):
    server = scripted(dialect="openai", more_routes={"/api/version": lambda: {"version": "1"}})

    assert await detect(Target(server.url)) == "openai"


@pytest.mark.parametrize(
    ("options", "offload"),
    [
        ("-ngl 33", None),
        ("-ngl 32", "partial"),
        ("--n-cpu-moe 20", "partial"),
        ("-ngl 0", "none"),
        ("-dev none", "none"),
    ],
)
def test_the_output_layer_counts_as_one_more(host, options, offload):
    description = Description({})
    llama_options.add_options(description, read_process(host.scripted(f"llama-server {options}").pid))

    assert model_side._offload(model_side.Cell(shape={"layers": 32}), description) == offload


async def test_managed_memory_shows_no_placement(host, cell_of, model):
    server = host.scripted("llama-server", env={"GGML_CUDA_ENABLE_UNIFIED_MEMORY": "1"}, model_path=model)

    assert (await cell_of(server)).traits.memory_shows_no_placement


async def test_weights_that_the_server_downloaded_are_its_own_though_newer(host, cell_of, model, monkeypatch):
    monkeypatch.setattr("ctxcert_agent.processes.local._START_TIME_SLACK_S", -3600)

    downloaded = await cell_of(host.scripted("llama-server -hf org/model", model_path=model))
    replaced = await cell_of(host.scripted("llama-server -m x", model_path=model))

    assert facts(downloaded, "model_digest") + facts(replaced, "model_digest") == [sha256_of(model), None]


async def test_nvfp4_is_named(host, cell_of, tmp_path):
    model = gguf(tmp_path / "m.gguf", **{"general.file_type": 39})

    assert facts(await cell_of(host.scripted("llama-server", model_path=model)), "quantization") == ["NVFP4"]


async def test_weights_belong_to_the_longest_name_that_fits(host, cell_of, tmp_path):
    (tmp_path / "app").mkdir()  # Python's own -m names no model
    thinking = gguf(tmp_path / "Qwen3-4B-Thinking-Q8_0.gguf")
    server = host.scripted(
        f"engine -m {tmp_path}/app", dialect="openai", models=["qwen3-4b", "qwen3-4b-thinking"], holds=[thinking]
    )

    cells = [await cell_of(server, model=name) for name in ("qwen3-4b", "qwen3-4b-thinking")]

    assert [facts(cell, "model_digest") for cell in cells] == [[None], [sha256_of(thinking)]]


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ("-nkvo", 1),
        ("-ngl 11", 1 / 3),
        ("--n-cpu-moe 20", 0.25),
        ("-ngl 11 -cmoe", 1 / 12),
        ("-ot attn=CPU", 0),
        ("", 0),
    ],
)
async def test_a_split_says_how_much_it_leaves_on_the_accelerator(host, cell_of, tmp_path, options, share):
    tensors = [("blk.0.attn_q.weight", 64), ("blk.0.ffn_up_exps.weight", 192)]
    model = write_gguf(tmp_path / "moe.gguf", MODELS["Qwen3-30B-A3B"][1] | {"qwen3moe.block_count": 32}, tensors)

    cell = await cell_of(host.scripted(f"llama-server {options}", model_path=model))

    assert cell.traits.asked_share == pytest.approx(share)
