"""The dashboard's addresses, and its answers to wrong requests."""

from urllib.parse import urlencode

import pytest
from aiohttp.test_utils import TestClient, TestServer

from ctxcert.v1.admin_service_pb2 import Node
from ctxcert.v1.certificate_pb2 import Flag
from ctxcert.v1.identity_service_pb2 import ROLE_AGENT
from ctxcert_aggregator.store.db.core import Store
from ctxcert_aggregator.web.routes import application
from tests.support.dashboard import add_node, add_record
from tests.support.simulated_records import HOSTILE, record


@pytest.mark.long
def test_every_cell_and_record_has_a_page_and_exports(troubled):
    cells = [cell for own in troubled.cells().values() for cell in own]
    queries = [urlencode({"node": c["node"], "id": c["cell_id"], "profile": c["latency_tier"]}) for c in cells]

    assert {troubled.get(f"/cell?{query}").status for query in queries} == {200}
    assert "this record is superseded" in troubled.get("/certificate?number=6").text
    assert troubled.get("/export?number=2&format=md").text.startswith("# Not certified: this record is expired.")


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/api/fleet?page=0", 400, "page must be a whole number from 1"),
        ("/api/fleet?per_page=%C2%B2", 400, "per_page must be a whole number"),
        ("/api/fleet?show=broken", 400, "show must be one of certified,"),
        ("/api/fleet?min_context=lots", 400, "min_context must be a token count such as 32768 or 32k"),
        ("/api/fleet?min_users=0", 400, "min_users must be a whole number"),
        ("/api/fleet?sort=size", 400, "sort must be one of node, -context, context"),
        ("/compare?a=1", 400, "must be a whole number"),
        ("/compare?a=1&b=999", 404, "no certificate 999"),
        ("/api/fleet?nodes=a", 400, "there is no parameter 'nodes'"),
        ("/api/cell?node=a", 400, "named by node, id and profile"),
        ("/api/cell?node=a&id=b&profile=c", 404, "no such cell"),
        ("/api/certificate?number=999", 404, "there is no certificate 999"),
        (f"/certificate?number={2**70}", 400, "must be a whole number"),
        ("/export?number=1&format=pdf", 400, "must be one of html, md, csv, json"),
        (f"/?{urlencode({HOSTILE: 1})}", 400, "&lt;script&gt;"),
        ("/?page=9", 200, "There is no page 9"),
        ("/a/b", 404, "no such page"),
    ],
)
def test_a_wrong_request_is_told_why(troubled, path, status, words):
    answer = troubled.get(path)

    assert answer.status == status
    assert words in answer.text
    assert answer.headers["Content-Security-Policy"].startswith("default-src 'none';")
    assert answer.headers["Cache-Control"] == "no-store"


async def test_a_flag_with_a_new_code_shows_everywhere(tmp_path):
    async def list_nodes():
        return [Node(name="gpu-1", role=ROLE_AGENT, flags=[Flag(code="on_fire", sentence="Put it out.")])]

    async def text_of(path):
        answer = await client.get(path)
        return await answer.text()

    async with Store(tmp_path / "ctxcert.db") as store:
        await store.transact(lambda sql: add_node(sql, "gpu-1"))
        await store.transact(lambda sql: add_record(sql, record()))
        async with TestClient(TestServer(application(store, list_nodes, None))) as client:
            assert "<b>On fire:</b> Put it out." in await text_of("/?show=flagged")
            assert "Flagged on_fire:</strong> Put it out." in await text_of("/certificate?number=1")
            assert '{"code": "on_fire", "sentence": "Put it out."}' in await text_of("/api/fleet")
            assert 'ctxcert_node_flag{flag="on_fire",node="gpu-1"} 1.0' in await text_of("/metrics")
