"""A cell's traits, against what release 0.2.0 inferred from its facts."""

import itertools
from pathlib import Path

import pytest

from ctxcert.facts import cell_id, text_of
from ctxcert.traits import traits_of
from ctxcert.v1.cell_pb2 import BackendTraits, Cell
from ctxcert_agent.backends import http
from ctxcert_agent.backends.modeld import backend as modeld
from ctxcert_agent.backends.modeld import facts as modeld_facts
from ctxcert_agent.cells import describe
from ctxcert_agent.hardware.inventory import HostReport
from ctxcert_agent.processes.local import LocalProcess
from ctxcert_agent.target import Target

RELEASED_BACKENDS = ["llama-server", "ollama", "vllm", "openai", "modeld"]
INFERRED_TRAITS = [field for field in BackendTraits.DESCRIPTOR.fields if field.number <= 7]
# Options and environments that 0.2.0 read correctly, or about which there is doubt.
OPTIONS = [
    "",
    "-ngl 0",
    "-ngl 10 -np 4",
    "--parallel=4 -kvu",
    "--parallel 2 --kv-unified",
    "--parallel 2 --no-kv-unified",
    "-np -1",
    "-sm layer",
    "-sm row",
    "--split-mode=tensor",
    "--tensor-split 3,1",
    "--tensor-parallel-size 2 --max-num-seqs 8",
    "--cpu-offload-gb 0",
    "--kv-offloading-size 8",
    "-kvo",
    "-nkvo",
    "--no_kv_offload",
    "--cpu-moe",
    "-ncmoe 12",
    "-ncmoe 12 -ncmoe 0",
    "--n-cpu-moe 12 -ncmoe 0",
    "-ot exps=CPU",
    "-ot exps=CPU -ot attn=CUDA0",
    "-ot exps=CUDA_Host",
    r"--override-tensor blk\.[0-9]\.ffn.*=CUDA1",
    "--override-tensor-draft exps=CPU",
    "-otd exps=CPU",
]
ENVIRONMENTS = [
    None,
    {},
    {"LLAMA_ARG_N_PARALLEL": "4", "OLLAMA_NUM_PARALLEL": "4", "LLAMA_ARG_SPLIT_MODE": "row"},
    {"LLAMA_ARG_N_CPU_MOE": "3"},
    {"LLAMA_ARG_CPU_MOE": "enabled"},
    {"LLAMA_ARG_KV_OFFLOAD": "disabled"},
    {"LLAMA_ARG_NO_KV_OFFLOAD": "0"},  # the server acts on this variable whatever its value is
    {"LLAMA_ARG_OVERRIDE_TENSOR": "exps=Vulkan_Host"},
]


@pytest.fixture
def find(scripted, monkeypatch, tmp_path):
    """Returns the cell of a scripted backend, as if its process had these options. With None, it has no process."""
    servers = {}

    async def no_version(*_):
        return None

    monkeypatch.setattr(describe, "host_report", lambda *_: HostReport({}, [], []))
    monkeypatch.setattr(modeld_facts, "_version", no_version)

    async def find(name, options=None, environment=None, declared=None):
        if name not in servers:
            servers[name] = scripted(dialect=name)
        process = None
        if options is not None:
            process = LocalProcess([1], "1@0", [name, *options.split()], environment, Path("/"))

        def find_server(host, port, is_server, found_before=None):
            return process if process and is_server(process) else None

        monkeypatch.setattr(http, "find_server", find_server)
        monkeypatch.setattr(modeld, "find_server", find_server)
        facts = {"backend_settings": declared} if declared else {}
        found = await describe.find_cell(Target(servers[name].url, name, facts=facts), tmp_path)
        return found.cell

    return find


def as_released(cell):
    return traits_of(Cell(facts=cell.facts))


def differences(cell):
    """Return the traits, with their values, that 0.2.0 would have inferred differently."""
    released = as_released(cell)
    traits = {field.name: getattr(cell.traits, field.name) for field in INFERRED_TRAITS}
    return {name: value for name, value in traits.items() if value != getattr(released, name)}


async def test_traits_are_sent_even_when_all_are_false(find):
    received = Cell.FromString((await find("openai")).SerializeToString())

    assert received.HasField("traits")
    assert received.traits == BackendTraits()


async def test_traits_are_no_part_of_the_id(find):
    cell = await find("ollama")
    assert cell.traits.loads_on_demand

    cell.ClearField("traits")

    assert cell_id(cell) == cell.id


@pytest.mark.parametrize("name", RELEASED_BACKENDS)
@pytest.mark.long
async def test_traits_from_a_process_are_those_that_the_release_inferred(find, name):
    own_options = {"vllm": ["", "--tensor-parallel-size 2 --max-num-seqs 8", "--cpu-offload-gb 0"], "ollama": ["serve"]}
    cases = list(itertools.product(own_options.get(name, OPTIONS), [None, {}]))
    cases += itertools.product(["", "-np 2 -sm row"], ENVIRONMENTS)
    for options, environment in cases:
        cell = await find(name, options, environment)

        assert cell.HasField("traits")
        assert differences(cell) == {}, (options, environment)


@pytest.mark.parametrize("name", RELEASED_BACKENDS)
async def test_traits_from_declared_settings_are_those_that_the_release_inferred(find, name):
    variables = ["OLLAMA_NUM_PARALLEL 4", "LLAMA_ARG_CPU_MOE=1", "defaults"]
    # Free text is only searched, so an option that is switched off still counts.
    for declared in [*OPTIONS, *variables, "--n-cpu-moe 0"]:
        cell = await find(name, declared=declared)

        assert differences(cell) == {}, declared


async def test_declared_settings_count_only_where_none_could_be_read(find):
    hidden = await find("ollama", "serve", None, declared="OLLAMA_NUM_PARALLEL 4")
    readable = await find("ollama", "serve", {}, declared="OLLAMA_NUM_PARALLEL 4")

    assert hidden.traits.kv_per_slot
    assert not readable.traits.kv_per_slot


@pytest.mark.parametrize(
    ("name", "options", "environment", "corrected"),
    [
        ("llama-server", "--n-cpu-moe 0", {}, {"part_on_host": False}),
        ("llama-server", "-ncmoe 0 --n_cpu_moe=0", None, {"part_on_host": False}),
        ("llama-server", "--kv-offload", {}, {"part_on_host": False}),
        ("llama-server", "", {"LLAMA_ARG_N_CPU_MOE": "0"}, {"part_on_host": False}),
        ("llama-server", "", {"LLAMA_ARG_CPU_MOE": "false"}, {"part_on_host": False}),
        ("llama-server", "", {"LLAMA_ARG_KV_OFFLOAD": "1"}, {"part_on_host": False}),
        ("llama-server", "--n-cpu-moe 0", {"LLAMA_ARG_N_CPU_MOE": "3"}, {}),
        ("llama-server", "--kv-offload -ot exps=CUDA_Host", {}, {}),
        ("llama-server", "-np 4 -no-kvu", {}, {"kv_per_slot": True}),
        ("llama-server", "-np 4 --kv_unified", {}, {"kv_per_slot": False}),
        ("llama-server", "-np 4", {"LLAMA_ARG_KV_UNIFIED": "1"}, {"kv_per_slot": False}),
        ("vllm", "--cpu-offload-gb 4", {}, {"part_on_host": True}),
    ],
)
async def test_settings_that_the_release_misread(find, name, options, environment, corrected):
    assert differences(await find(name, options, environment)) == corrected


async def test_a_slot_count_may_be_declared_with_an_equals_sign(find):
    assert differences(await find("ollama", declared="OLLAMA_NUM_PARALLEL=4")) == {"kv_per_slot": True}
    assert differences(await find("llama-server", declared="--parallel=-1")) == {}


@pytest.mark.parametrize(
    ("options", "environment", "offload", "part_on_host"),
    [
        ("", {}, None, False),
        ("-ngl 0", {}, "none", False),
        ("--n-cpu-moe 0", {}, None, False),
        ("--kv-offload", {}, None, False),
        ("--n-cpu-moe 2", {}, "partial", True),
        ("--cpu-moe", None, "partial", True),
        ("-nkvo --kv-offload", {}, "partial", True),
        ("-ot exps=CPU", {}, "partial", True),
        ("", {"LLAMA_ARG_KV_OFFLOAD": "off"}, "partial", True),
        ("", {"LLAMA_ARG_CPU_MOE": "1"}, "partial", True),
        ("-ot exps=CPU -ot attn=CUDA0", {}, None, True),
        ("-ot exps=CUDA_Host", {}, None, True),
        ("-ncmoe 2 -ncmoe 0", {}, None, True),
        ("", {"LLAMA_ARG_KV_OFFLOAD": "disabled"}, None, True),
    ],
)
async def test_a_doubt_sets_the_trait_and_leaves_the_offload_fact_alone(
    find, options, environment, offload, part_on_host
):
    """The fact is part of the id, so these answers are also those of 0.2.0."""
    cell = await find("llama-server", options, environment)

    assert (text_of(cell.facts, "offload"), cell.traits.part_on_host) == (offload, part_on_host)
