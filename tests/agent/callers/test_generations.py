import pytest

from ctxcert_agent.callers.generations import V0, V1, generation_of


@pytest.mark.parametrize(
    ("version", "backend", "generation"),
    [
        ("v0.36.0", "ollama", V0),
        ("v0.37.1", "modeld", V0),
        ("v1.4.0", "vllm", V1),
        ("dev", "modeld", V0),
        ("dev", "vllm", V1),
    ],
)
def test_an_unknown_version_is_tried_as_the_nearest_generation(version, backend, generation):
    assert generation_of(version, backend) is generation


@pytest.mark.long
def test_an_unknown_version_is_named_in_the_record(scripted, certify, stand_in, tmp_path):
    program = tmp_path / "contenox"
    program.write_text(f'#!/bin/sh\n[ "$1" = version ] && echo contenox version v2.1.0 && exit\nexec {stand_in} "$@"\n')
    program.chmod(0o755)

    record = certify(scripted().url, "--contenox", program).record

    assert (record["provisional_context"], record["cell"]["facts"]["contenox_version"]["text"]) == (1024, "v2.1.0")
    assert "has not been run against contenox v2.1.0" in " ".join(record["cell"]["notes"])
