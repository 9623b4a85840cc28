import contextlib
import os
import random
import struct
import tracemalloc

import pytest

from ctxcert.errors import ConfigError
from ctxcert.facts import value_of
from ctxcert_agent.model import gguf
from ctxcert_agent.model.files import read_model
from tests.support.models import LLAMA, string, write_gguf

HUGE = 2**62


def test_a_file_from_the_reference_writer(tmp_path):
    reference, numpy = pytest.importorskip("gguf"), pytest.importorskip("numpy")
    writer = reference.GGUFWriter(tmp_path / "m.gguf", "llama", split_max_tensors=2)
    writer.add_token_list([f"token {n}" * (n % 9) + "." for n in range(30_000)])  # spans several chunks
    writer.add_chat_template("x" * 10_000)
    writer.add_context_length(8192)
    writer.add_file_type(reference.LlamaFileType.MOSTLY_Q4_K_M)
    for layer in range(5):
        blocks = numpy.zeros((3, 144), numpy.uint8)
        writer.add_tensor(f"blk.{layer}.attn_q.weight", blocks, raw_dtype=reference.GGMLQuantizationType.Q4_K)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    shards = sorted(tmp_path.iterdir())

    for path in (shards[0], shards[2], tmp_path):
        model = read_model(path)

        assert (model.files, model.shape.weights_bytes) == (shards, 5 * 3 * 144)
        assert [value_of(fact) for fact in model.facts.values()] == ["llama", "Q4_K_M", 8192]

    shards[1].unlink()
    with pytest.raises(ConfigError, match="shard 2 of 3"):
        read_model(shards[0])
    with pytest.raises(ConfigError, match="shards must keep names"):
        read_model(shards[0].rename(tmp_path / "renamed.gguf"))


def test_the_type_tables_agree_with_the_reference():
    reference = pytest.importorskip("gguf")
    for number, (name, *block) in gguf.TENSOR_TYPES.items():
        kind = reference.GGMLQuantizationType(number)
        assert (name, tuple(block)) == (kind.name, reference.GGML_QUANT_SIZES[kind])
    for number, name in gguf.FILE_TYPES.items():
        assert reference.LlamaFileType(number).name.split("_", 1)[1] == name


def test_a_tensor_type_from_the_future_is_sized_by_its_room(tmp_path):
    model = read_model(write_gguf(tmp_path / "m.gguf", LLAMA, [("a", 96), ("b", 32)], kind=200))

    assert model.shape.weights_bytes == 128
    assert "quantization" not in model.facts


def test_a_file_cut_at_any_byte_is_refused(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", LLAMA | {"tokens": ["a", "bc"], "scores": [0.5, 1.0]})
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(ConfigError, match=r"truncated|not a GGUF"):
            read_model(path)


@pytest.mark.long
def test_damage_anywhere_gives_a_model_or_a_clear_refusal(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", LLAMA | {"tokens": ["a", "bc"], "general.alignment": 32})
    sound, dice = path.read_bytes(), random.Random(0)
    for _ in range(1500):
        damaged = bytearray(sound)
        damaged[dice.randrange(len(sound))] = dice.choice([0, 1, 6, 8, 9, 12, 127, 255])
        path.write_bytes(damaged)
        with contextlib.suppress(ConfigError):
            assert read_model(path).shape.weights_bytes <= len(sound)


def start(tensors=0, keys=1, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        (start(version=1), "version is 1"),
        (b"GGUF" + struct.pack(">IQQ", 3, 1, 1), "little-endian"),
        (start(tensors=HUGE), "claims"),
        (start(keys=HUGE), "claims"),
        (start() + struct.pack("<Q", HUGE), "a name claims"),
        (start() + string("k") + struct.pack("<IQ", 8, 2**30), "over 256 MiB"),
        (start() + string("k") + struct.pack("<IIQ", 9, 8, HUGE), "strings"),
        (start() + string("k") + struct.pack("<IIQQ", 9, 8, 9, 2**64 - 1), "past the end"),
        (start() + string("k") + struct.pack("<IIQ", 9, 4, HUGE), "past the end"),
        (start() + string("k") + struct.pack("<IIQ", 9, 9, 1), "type 9"),
        (start(keys=2), "appears twice"),
        (start() + string("general.alignment") + struct.pack("<II", 4, 0), "alignment"),
        (start(1, 0) + string("t") + struct.pack("<I", 2**31), "dimensions"),
        (start(1, 0) + string("t") + struct.pack("<IQQIQ", 2, HUGE, HUGE, 0, 0), "past the end"),
        (start(2, 0) + (string("t") + struct.pack("<IQIQ", 1, 8, 0, 0)) * 2, "overlaps"),
        (start(0, 0), "not a model"),
        (b"version https://git-lfs", "not a GGUF file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_hostile_header_in_a_huge_file_is_refused_in_bounded_memory(tmp_path, header, cause):
    path = tmp_path / "m.gguf"
    path.write_bytes(header)
    os.truncate(path, 100 * 10**9)

    tracemalloc.start()
    try:
        with pytest.raises(ConfigError, match=cause):
            read_model(path)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_what_is_not_a_file_is_refused_without_opening_it(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in (("pipe", "not a regular file"), ("none", "does not exist"), (".", "0 GGUF models")):
        with pytest.raises(ConfigError, match=cause):
            read_model(tmp_path / name)


def test_names_from_the_file_carry_no_terminal_codes(tmp_path):
    model = read_model(write_gguf(tmp_path / "m.gguf", {"general.architecture": "a\x1b[2Jb"}))

    assert value_of(model.facts["model_family"]) == "a[2Jb"


def test_shards_share_one_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(gguf, "MAX_STRINGS", 100)
    for number in range(2):
        keys = LLAMA | {"split.no": number, "split.count": 2, "tokens": ["a"] * 60}
        path = write_gguf(tmp_path / f"m-0000{number + 1}-of-00002.gguf", keys)

    with pytest.raises(ConfigError, match="more tensors or strings"):
        read_model(path)
