"""The check between runs reads again only what has changed, and misses no change."""

import hashlib
import os
import time
from unittest import mock

import pytest

from ctxcert.facts import digest, text_of
from ctxcert_agent import cache
from ctxcert_agent.cells.poller import BackendPoller
from ctxcert_agent.config import CellSource, Settings
from ctxcert_agent.target import Target
from ctxcert_agent.workload import own_code


@pytest.fixture
def settled(monkeypatch):
    """Files count as old at once, so a test that changes one first lets the file system's clock move on."""
    monkeypatch.setattr(cache, "_CLOCK_STEP_S", -1)


def rewrite(path, text):
    """As `cp -p` would: the size and the modification time stay."""
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        time.sleep(0.005)
        path.write_text(text)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_file_is_read_again_only_when_it_has_changed(tmp_path, settled):
    (path := tmp_path / "a").write_text("one")
    read = mock.Mock(side_effect=lambda path: path.read_text())
    once = cache.unless_unchanged(read, lambda path: [path])

    assert (once(path), once(path), read.call_count) == ("one", "one", 1)
    rewrite(path, "two")
    assert once(path) == "two"
    path.unlink()
    with pytest.raises(FileNotFoundError):
        once(path)


def test_weights_are_hashed_once_and_again_when_they_change(tmp_path, monkeypatch):
    weights, reads, hash_file = tmp_path / "m.gguf", [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda *arguments: reads.append(1) or hash_file(*arguments))
    weights.write_bytes(b"one")
    before = weights.stat()

    digests = [cache.weights_digest([weights], tmp_path) for _ in range(2)]
    while weights.stat().st_ctime_ns == before.st_ctime_ns:
        weights.write_bytes(b"two")
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` would

    assert (digests, len(reads)) == ([f"sha256:{hashlib.sha256(b'one').hexdigest()}"] * 2, 1)
    assert cache.weights_digest([weights], tmp_path) == f"sha256:{hashlib.sha256(b'two').hexdigest()}"


def test_a_file_that_was_just_written_is_not_taken_to_be_at_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_CLOCK_STEP_S", 3600)
    (tmp_path / "a").write_text("one")

    assert cache.state_of([tmp_path / "a"]) is None


@pytest.mark.parametrize("enough_chars", [20, 10_000])
@pytest.mark.parametrize(
    "change",
    [
        lambda root: rewrite(root / "c.py", "c = 2"),
        lambda root: (root / "a.py").write_text("a = 1"),
        lambda root: (root / "z.py").write_text("z = 1"),
        lambda root: (root / "b.py").unlink(),
        lambda root: (root / "b.py").rename(root / "b2.py"),
    ],
)
def test_the_codes_digest_follows_every_change(tmp_path, settled, monkeypatch, change, enough_chars):
    monkeypatch.setattr(own_code.limits, "SOURCE_CHARS", enough_chars)
    for name in "bcde":
        (tmp_path / f"{name}.py").write_text(f"{name} = 1")
    first = own_code.code_digest(tmp_path)
    with mock.patch.object(own_code, "_join", side_effect=AssertionError("read again")):
        assert own_code.code_digest(tmp_path) == first

    change(tmp_path)

    assert own_code.code_digest(tmp_path) == digest(own_code.read_code(tmp_path))


async def test_contenox_is_asked_once_for_all_models_and_again_at_the_next_check(scripted, tmp_path):
    (program := tmp_path / "contenox").write_text(f"#!/bin/sh\necho >> {tmp_path}/calls\ncat {tmp_path}/version\n")
    program.chmod(0o755)
    source = CellSource(Target(scripted(dialect="ollama", models=("a", "b", "c")).url, contenox=program))
    poller = BackendPoller(source, Settings(tmp_path, [source], labels={}))

    for searches, version in [(1, "v1.0.0"), (2, "v1.0.0"), (4, "v1.0.1")]:  # a change is read twice
        (tmp_path / "version").write_text(f"contenox version {version}")
        await poller.check()

        assert [text_of(each.cell.facts, "contenox_version") for each in poller.report.cells] == [version] * 3
        assert (tmp_path / "calls").read_text() == "\n" * searches
