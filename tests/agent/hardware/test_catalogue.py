import pytest

from ctxcert.errors import ConfigError
from ctxcert_agent.hardware import catalogue
from tests.support import recorded_devices as r
from tests.support.machine import GIB, source, values


def test_every_entry_names_its_source_and_can_be_asked_for():
    entries = catalogue.load()
    for entry in entries.built_in:
        assert entry.source
        for size in entry.memory_gb or [64]:
            assert values(entries.named(f"{entry.name} {size:g}GB"))["accelerator_model"] == entry.name


@pytest.mark.parametrize(
    ("text", "size_gb", "rate"),
    [
        ("4090", 24, 1008),
        ("rtx4090", 24, 1008),
        ("RTX 3060 8GB", 8, 240),
        ("rtx 3060 12 gb", 12, 360),
        ("RTX 4070", 12, 504.2),
        ("M4 Max 36GB", 36, 410),
        ("A100-SXM4-80GB", 80, 2039),
        ("H100 80GB HBM3", 80, 3350),
        ("mi300x", 192, 5300),
    ],
)
def test_names_as_people_write_them(text, size_gb, rate):
    found = values(catalogue.load().named(text))

    assert (found["memory_bytes"], found["memory_bandwidth_gb_s"]) == (size_gb * GIB, rate)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("RTX 4091", "nearest is 'NVIDIA GeForce RTX 4090'"),
        ("RTX 3060", r"\(8, 12 GB\)"),
        ("RTX 4090 48GB", r"\(24 GB\)"),
        ("H100", "could be any of"),
        ("", "has no ''"),
    ],
)
def test_an_unclear_name_is_refused(text, words):
    with pytest.raises(ConfigError, match=words):
        catalogue.load().named(text)


def test_the_operator_extends_and_overrides_but_not_against_the_driver(machine, tmp_path):
    file = tmp_path / "devices.toml"
    file.write_text(
        '[[devices]]\nname = "RTX 4090"\nmemory_gb = [48]\nmemory_type = "GDDR6X"\n'
        '[[devices]]\nname = "L40S"\nmemory_bandwidth_gb_s = 800\nmemory_bus_bits = 64\n'
    )
    machine.nvidia(r.card("NVIDIA GeForce RTX 4090", 49140, 10501, 384))
    machine.nvidia(r.L40S)

    modified, l40s = machine.accelerators(catalogue_file=file)

    assert (values(modified)["memory_type"], source(modified, "memory_type")) == ("GDDR6X", "operator")
    assert (values(l40s)["memory_bandwidth_gb_s"], values(l40s)["memory_bus_bits"]) == (800, 384)
    assert source(l40s, "memory_type") == "catalogue"


def test_a_mistake_in_the_operator_s_file_names_its_line(tmp_path):
    file = tmp_path / "devices.toml"
    file.write_text('[[devices]]\nname = "X"\nmemory_bandwith_gb_s = 1\n')

    with pytest.raises(ConfigError, match=r"line 3.*nearest is memory_bandwidth_gb_s"):
        catalogue.load(file)
