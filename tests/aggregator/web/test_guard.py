"""Who may read the dashboard."""

import base64

from tests.support.dashboard import Dashboard

TOKEN = "0123456789abcdef0123"


def test_without_a_token_it_only_reads_and_only_under_a_loopback_name(troubled):
    def status(host):
        return troubled.get("/api/fleet", Host=host).status

    assert {status(host) for host in ("localhost:9000", "127.0.0.1", "[::1]:7460")} == {200}
    assert {status(host) for host in ("rebound.example", "127.0.0.1.example", "localhost.example", "", "[")} == {421}
    assert {troubled.get("/", method).status for method in ("POST", "PUT", "DELETE")} == {405}


def test_with_a_token_every_path_needs_it(tmp_path):
    def basic(password):
        return "Basic " + base64.b64encode(f"anyone:{password}".encode()).decode()

    (tmp_path / "token").write_text(f"{TOKEN}\n")
    with Dashboard(tmp_path, token_file=str(tmp_path / "token")) as dashboard:
        wrong = ("", "Bearer", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}é", "Basic !", basic(""), TOKEN)

        assert {dashboard.get(path).status for path in ("/", "/api/fleet", "/metrics", "/export", "/x")} == {401}
        assert {dashboard.get("/", Authorization=value).status for value in wrong} == {401}
        for value in (f"Bearer {TOKEN}", basic(TOKEN)):
            assert "No agent has joined" in dashboard.get("/", Authorization=value, Host="certs.example.net").text
