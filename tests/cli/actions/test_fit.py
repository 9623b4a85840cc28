import json

import pytest
from click.testing import CliRunner

from ctxcert.errors import ConfigError
from ctxcert.facts import number_of
from ctxcert_agent.hardware.catalogue import load as load_catalogue
from ctxcert_cli.main import cli
from tests.support.models import LLAMA, config, metadata, write_gguf


@pytest.fixture
def model(tmp_path):
    return write_gguf(tmp_path / "m.gguf", LLAMA | {"llama.context_length": 65536}, [("output.weight", 5 * 2**30)])


def run(*arguments):
    return CliRunner().invoke(cli, ["fit", *map(str, arguments)], catch_exceptions=False).output


def fits(*arguments):
    return [tier["fits"] for tier in json.loads(run(*arguments, "--json"))["tiers"]]


def test_the_table(model):
    lines = [" ".join(line.split()) for line in run(model, "--device", "RTX 3060 12GB").splitlines()]

    assert "32k 4.0 GiB 9.2 GiB yes 37.2 tok/s" in lines
    assert "128k 16.0 GiB 21.2 GiB no 16.0 tok/s longer than the model was trained for" in lines
    assert lines[-1].startswith("Fitting is not certification")


def test_more_devices_or_a_smaller_cache_fit_more(model):
    card = (model, "--device", "RTX 3060 12GB", "--tiers", "128k,32k,64k")

    assert fits(*card) == [True, False, False]
    assert fits(*card, "--kv-precision", "Q8_0") == [True, True, False]
    assert fits(*card, "--count", 2) == [True, True, True]


def test_a_model_larger_than_this_host_does_not_fit(tmp_path):
    huge = write_gguf(tmp_path / "m.gguf", LLAMA, [("output.weight", 8 * 2**40)])

    assert fits(huge, "--device", "cpu", "--tiers", "4k") == [False]


def test_an_unknown_architecture_is_labelled_a_guess(tmp_path):
    novel = write_gguf(tmp_path / "m.gguf", metadata("novel", 32, 32, 8, 4096))

    assert fits(novel, "--device", "RTX 3060 12GB", "--tiers", "4k,128k") == [True, None]
    assert "a guess" in run(novel, "--device", "4090")


NEMOTRON_3_NANO = config("nemotron_h", 52, 32, 2, 2688, 128, n_routed_experts=128, moe_intermediate_size=1856)
LLAMA_4_MAVERICK = {
    "model_type": "llama4",
    "text_config": config("llama4_text", 48, 40, 8, 5120, 128, num_local_experts=128, interleave_moe_layer_step=2),
}


@pytest.mark.parametrize(
    ("dimensions", "cause"),
    [(NEMOTRON_3_NANO, "the architecture nemotron_h"), (LLAMA_4_MAVERICK, "the architecture llama4_text")],
)
def test_the_bare_config_of_an_architecture_that_is_not_modelled_gives_no_figure(tmp_path, dimensions, cause):
    usual = {"vocab_size": 131072, "intermediate_size": 8192, "torch_dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(dimensions | usual))

    output = run(tmp_path, "--device", "H200", "--tiers", "4k")

    assert "weights of unknown size" in output
    assert "4k unknown unknown unknown unknown" in " ".join(output.split())
    assert f"does not model {cause}, so there is no estimate" in output
    assert "Give the model's GGUF file, or its folder" in output


@pytest.mark.parametrize("options", [["--tiers", "0"], ["--tiers", "4k,"], ["--device", "cpu", "--count", "2"]])
def test_wrong_options_are_refused(model, options):
    with pytest.raises(ConfigError, match="--"):
        run(model, *options)


def test_each_user_has_a_cache_of_their_own_and_all_share_the_weights(model):
    card = (model, "--device", "RTX 3060 12GB", "--tiers", "8k,16k,32k")
    alone = json.loads(run(*card, "--json"))
    shared = json.loads(run(*card, "--users", 4, "--json"))

    assert (alone["users"], shared["users"]) == (1, 4)
    assert shared["tiers"][0] == alone["tiers"][2] | {"tokens": 8192}
    assert [tier["fits"] for tier in shared["tiers"]] == [True, False, False]
    assert "that of 4 users together" in run(*card, "--users", 4)


def test_several_devices_stand_side_by_side_with_the_figures_that_each_has_alone(model):
    names = ["RTX 3060 12GB", "M4 Max 128GB"]
    both = (model, "--device", names[0], "--device", names[1])
    lines = [" ".join(line.split()) for line in run(*both).splitlines()]

    assert json.loads(run(*both, "--json")) == {
        "devices": [json.loads(run(model, "--device", name, "--json")) for name in names]
    }
    assert "Device 2 Apple M4 Max, 128.0 GiB, 546 GB/s" in lines
    assert "128k 16.0 GiB no, 21.2 GiB yes, 21.2 GiB, 24.2 tok/s" in lines
    assert "From 128k up, a tier is longer than the model was trained for." in lines
    assert [line[:9] for line in lines if "shared with the system" in line] == ["Device 2:"]


@pytest.mark.long
def test_every_listed_device_can_be_named_and_has_the_listed_figures(tmp_path):
    own = tmp_path / "devices.toml"
    own.write_text('[[devices]]\nname = "Lab card"\nmemory_gb = [1.5, 3]\nmemory_bandwidth_gb_s = 70\n')
    catalogue = load_catalogue(own)

    listed = json.loads(run("--list-devices", "--json", "--catalogue", own))["devices"]

    assert {"Lab card 1.5GB", "NVIDIA GeForce RTX 4090"} < {device["name"] for device in listed}
    for device in listed:
        facts = catalogue.named(device["name"] if device["memory_gb"] else f"{device['name']} 64GB")
        assert number_of(facts, "memory_bytes") == (device["memory_gb"] or 64) * 2**30
        assert number_of(facts, "memory_bandwidth_gb_s") == device["memory_bandwidth_gb_s"]
    assert "NVIDIA GeForce RTX 4090 24 GB 1008 GB/s" in " ".join(run("--list-devices").split())
