"""modeld's wire against recordings of the real daemon, and its rules against a scripted one."""

import json
from datetime import UTC, datetime

import pytest

from ctxcert.facts import number_of, text_of
from ctxcert.v1 import sample_pb2 as pb
from ctxcert_agent.backends.modeld import facts, manifest
from ctxcert_agent.backends.modeld.client import ModeldClient
from ctxcert_agent.backends.modeld.lease import locate
from ctxcert_agent.backends.modeld.wire import ModeldDecoder
from ctxcert_agent.backends.registry import connect, server_root
from ctxcert_agent.failure import Failure
from ctxcert_agent.target import Target
from ctxcert_agent.wire.endpoint import Endpoint
from ctxcert_agent.wire.reply import answer_of
from ctxcert_agent.wire.tap import Tap
from tests.support.command import DECLARED
from tests.support.modeld import RECORDINGS, Replay, recording

ON_A_GPU = [fact.replace("device_kind=cpu", "device_kind=gpu") for fact in DECLARED if "digest" not in fact]


class Bytewise(ModeldDecoder):
    """Frames, headers and messages may be split anywhere."""

    def from_client(self, at, data):
        for piece in [bytes([byte]) for byte in data] or [b""]:
            super().from_client(at, piece)

    def from_server(self, at, data):
        for piece in [bytes([byte]) for byte in data] or [b""]:
            super().from_server(at, piece)


async def replay(entries, decoder=ModeldDecoder):
    """Send the recorded requests through the tap to a server that gives the recorded answers."""
    server = Replay(entries)
    async with Tap(Endpoint("127.0.0.1", server.port), decoder) as tap:
        client = ModeldClient(f"http://{tap.address}")
        for entry in entries:
            await client.call(entry["method"], entry.get("request") or {})
        replies = tap.take()
        client.close()
    server.die()
    return replies


def counts(reply):
    names = ("stable", "reused", "prefilled", "dropped", "suffix", "prompt", "completion")
    return tuple(getattr(reply.figures, f"{name}_tokens") for name in names)


@pytest.mark.parametrize("decoder", [ModeldDecoder, Bytewise])
async def test_a_cold_and_a_warm_turn(decoder):
    cold, warm = await replay(recording("cold-turn") + recording("warm-turn"), decoder)

    assert (counts(cold), counts(warm)) == ((663, 0, 679, 0, 16, 679, 11), (663, 663, 15, 27, 15, 678, 16))
    assert (cold.figures.ending, warm.figures.ending) == (pb.ENDING_STOP, pb.ENDING_LENGTH)
    assert answer_of(cold.outputs) == 'The release codename is "BLUEFIN".'
    assert (
        min(cold.figures.load_ms, cold.figures.ensure_prefix_ms, cold.figures.prefill_suffix_ms, cold.figures.decode_ms)
        > 0
    )
    assert not warm.figures.HasField("load_ms")


async def test_a_new_session_is_not_cold():
    [turn] = await replay(recording("new-session-still-warm"))

    assert turn.figures.reused_tokens == 663


async def test_the_whole_suffix_is_computed_on_every_turn():
    turns = await replay(recording("reuse-rules"))

    assert [(turn.figures.reused_tokens, turn.figures.prefilled_tokens) for turn in turns] == [
        (0, 678), (332, 346), (332, 369), (663, 38),
    ]  # fmt: skip


@pytest.mark.parametrize(("name", "resident"), [("beyond-hot-window", 327), ("manifest-and-decode-traps", 37)])
async def test_input_that_left_the_window_without_an_error_is_not_counted_as_prompt(name, resident):
    turn = (await replay(recording(name)))[0]

    assert (turn.failure, turn.figures.stable_tokens > 650, turn.figures.prompt_tokens) == (None, True, resident)


@pytest.mark.parametrize(
    ("note", "kind"),
    [
        ("slot held by another handle", pb.ERROR_KIND_BUSY),
        ("unknown model", pb.ERROR_KIND_SETUP),
        ("prefix larger than window", pb.ERROR_KIND_OVERFLOW),
        ("suffix larger than window", pb.ERROR_KIND_OVERFLOW),
        ("stable hash differs from EnsurePrefix", pb.ERROR_KIND_BACKEND),
        ("in-band error, gRPC status OK", pb.ERROR_KIND_UNSUPPORTED),
    ],
)
async def test_recorded_errors(note, kind):
    [reply] = await replay([entry for entry in recording("errors") if entry.get("note") == note])

    assert reply.failure.kind == kind


async def test_facts_from_a_recorded_discovery():
    server = Replay(recording("discover"))
    async with connect(Target(server.url)) as backend:
        description = await backend.describe()
    server.die()

    assert (backend.name, text_of(description.facts, "model_digest")[:15]) == ("modeld", "sha256:ca57ed8a")
    assert (number_of(description.facts, "trained_tokens"), description.loaded) == (8192, False)
    assert (description.capacity.kv_bytes_per_token, description.capacity.weights_bytes) == (23040, 144810752)


def test_the_window_is_the_hot_one_and_not_the_planners():
    info = recording("memory-limit-and-idle")[0]["response"]

    assert (facts.hot_window(info), info["planner_effective_context"]) == (4364, 8192)


def test_layers_asked_for_on_a_host_without_an_accelerator_are_on_the_cpu():
    [info] = [entry["response"] for entry in recording("clamp-and-fallback") if "GPU layers" in entry.get("note", "")]

    assert facts.placement("llama", info, None) == pb.Placement(accelerator_share=0)


def test_the_manifest_counts_bytes():
    roles = ("system", "user", "assistant")
    prefix, suffix = manifest.split([{"role": role, "content": "\u00e9\u00e9"} for role in roles])

    assert [(s["kind"], s["byte_start"], s["byte_end"]) for s in suffix["Manifest"]["segments"]] == [
        ("system", 0, 4), ("user", 4, 8), ("assistant", 8, 12),
    ]  # fmt: skip
    assert (prefix["Manifest"], len(suffix["Text"])) == (suffix["Manifest"], 4)


def test_a_lease_is_live_until_its_ttl_in_nanoseconds_has_passed():
    url = server_root(str(RECORDINGS / "lease.json"))

    assert locate(url, datetime(2026, 12, 25, 8, 23, 35, tzinfo=UTC)).endpoint == Endpoint("127.0.0.1", 35441)
    with pytest.raises(Failure, match="ran out"):
        locate(url, datetime(2026, 12, 25, 8, 23, 36, tzinfo=UTC))


def write_lease(folder, server, instance="one"):
    lease = {"instance_id": instance, "renewed_at": datetime.now(UTC).isoformat(), "ttl": 600 * 10**9}
    (folder / "modeld.lease").write_text(json.dumps(lease | {"meta": {"endpoint": f"127.0.0.1:{server.port}"}}))


@pytest.mark.parametrize(("text", "message"), [("{", "not a modeld lease"), (None, "not the lease's holder")])
def test_a_lease_that_cannot_be_trusted(scripted, certify, tmp_path, text, message):
    write_lease(tmp_path, scripted(dialect="modeld"), "an earlier daemon")
    if text:
        (tmp_path / "modeld.lease").write_text(text)

    result = certify(tmp_path)

    assert result.status == 3
    assert message in result.stderr


def test_a_held_slot_is_busy_and_is_never_taken(scripted, certify, tmp_path):
    server = scripted(dialect="modeld")
    editors = server.active = {"model_name": "scripted", "type": "llama", "config": {"NumCtx": 0}}
    server.held_by_another = True
    write_lease(tmp_path, server)

    result = certify(tmp_path)

    assert (result.status, result.tier()["verdict"]) == (3, "VERDICT_INCONCLUSIVE")
    assert "slot is held" in result.record["summary"]
    assert server.active is editors
    assert not {"UnloadModel", "EnsurePrefix", "CloseSession"} & {method for method, _ in server.calls}


def test_layers_moved_to_the_cpu_to_make_room_are_a_fallback(scripted, certify):
    server = scripted(dialect="modeld", device="gpu", layers_up_to=1024)

    result = certify(server.url, "--tiers", "1k,2k", *ON_A_GPU)

    assert (result.record["provisional_context"], result.tier(2048)["failed_gates"]) == (1024, ["fallback"])
    assert "Only 77% of the model" in result.record["summary"]
    assert not server.held


async def test_openvino_merges_messages_and_defers_prefill(scripted):
    server = scripted(dialect="modeld", engine="openvino", device="accel", tokens_per_message=4)
    messages = [{"role": "system", "content": "x"}, {"role": "user", "content": "Explain every"}]
    async with connect(Target(server.url)) as backend:
        description = await backend.describe()
        await backend.begin(1024)
        reply = await backend.raw_turn(messages, 16, lambda _: None)
        await backend.settle(reply)
        seen = await backend.observe()

    assert (len(reply.outputs), reply.figures.completion_tokens, reply.figures.ending) == (4, 16, pb.ENDING_LENGTH)
    assert not any(map(reply.figures.HasField, ("reused_tokens", "ensure_prefix_ms", "decode_ms")))
    assert (seen.placement.accelerator_share, "model_digest" in description.facts) == (1, False)


def test_contenox_v1_cannot_use_modeld(scripted, certify, stand_in):
    result = certify(scripted(dialect="modeld").url, "--contenox", stand_in)

    assert result.status == 3
    assert "contenox v1.0.0 cannot use modeld" in result.stderr
