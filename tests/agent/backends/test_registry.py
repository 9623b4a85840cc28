"""A backend that is only a class and a row in the table, and what the table costs the other backends."""

import subprocess
import sys

import pytest

from ctxcert.errors import ConfigError
from ctxcert.facts import text_of
from ctxcert.traits import traits_of
from ctxcert.v1.cell_pb2 import BackendTraits
from ctxcert.v1.record_pb2 import Record
from ctxcert_agent.backends.openai import OpenAI
from ctxcert_agent.backends.registry import BACKENDS, server_root
from ctxcert_agent.cells import discovery
from ctxcert_agent.cells.describe import find_cell
from ctxcert_agent.target import Target
from ctxcert_cli.terminal.window_settings import settings_for


class Newcomer(OpenAI):
    name = "newcomer"
    usual_port = 8080
    loads_on_demand = True
    how_to_widen = "raise --window"

    @classmethod
    def how_to_set_window(cls, tokens, slots):
        return f"start it with --window {tokens}"


async def test_a_new_backend_brings_its_own_traits_and_advice(scripted, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setitem(BACKENDS, "newcomer", Newcomer)
        found = await find_cell(Target(scripted(dialect="openai").url, "newcomer"), tmp_path)
        record = Record(cell=found.cell, certified_context=4096)

        assert text_of(found.cell.facts, "backend") == "newcomer"
        assert traits_of(found.cell) == BackendTraits(loads_on_demand=True, how_to_widen="raise --window")
        assert "start it with --window 4096" in settings_for(record)
    assert "set its window to 4096 tokens" in settings_for(record)  # as a release without that backend shows it


def test_a_port_that_two_backends_share_is_searched_once(monkeypatch):
    monkeypatch.delenv("CTXCERT_SEARCH", raising=False)
    monkeypatch.setitem(BACKENDS, "newcomer", Newcomer)

    assert discovery._addresses(None).count("http://127.0.0.1:8080") == 1
    assert discovery._addresses("newcomer") == ["http://127.0.0.1:8080"]


def test_the_table_loads_no_library_that_only_one_backend_needs():
    code = "import sys, ctxcert_agent.backends.registry; print(*sys.modules)"

    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()

    assert not {"grpclib", "hpack", "prometheus_client"} & set(loaded)


@pytest.mark.parametrize("text", ["box:81", " http://box:81/ ", "http://box:81/v1/chat/completions", "box:81/api#top"])
def test_an_address_is_taken_as_people_paste_it(text):
    assert server_root(text) == "http://box:81"


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("ftp://box", "not a backend's address"),
        ("box:port", "not a backend's address"),
        ("http://me:secret@box", "must not hold credentials"),
    ],
)
def test_an_address_that_cannot_be_used_is_refused(text, problem):
    with pytest.raises(ConfigError, match=problem):
        server_root(text)
