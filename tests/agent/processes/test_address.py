"""From an address to the process that serves it."""

import contextlib
import os
import socket
import struct
import sys
import threading
import time

import pytest

from ctxcert_agent.processes import sockets
from ctxcert_agent.processes.address import find_server
from tests.support.host import in_container

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forwarders are followed on Linux only")


@pytest.fixture
def name(host):
    """A program's name that no other test uses."""
    return host.folder.name


@pytest.fixture
def find(name):
    def found_at(server, address="127.0.0.1", found_before=None):
        process = find_server(address, server.port, lambda each: each.runs(name), found_before)
        return process and (process.pid, process.is_forwarded)

    return found_at


def test_a_server_is_found_at_its_own_address_only(host, name, find):
    server = host.scripted(name)

    assert find(server) == find(server, "localhost") == (server.pid, False)
    assert find(server, "127.0.0.2") is None


@pytest.mark.long
def test_a_forwarder_is_followed_to_the_one_server_that_it_leads_to(host, name, find):
    first, second = host.scripted(name), host.scripted(name)

    assert find(host.forward(second.port)) == (second.pid, True)
    assert find(host.forward(host.forward(first.port).port)) == (first.pid, True)


@pytest.mark.long
def test_a_published_port_is_followed_into_its_container(host, name, find):
    host.scripted(name)
    host.scripted(name, prefix=in_container())
    server = host.scripted(name, prefix=in_container())

    assert find(host.publish(server)) == (server.pid, True)


def test_a_tunnel_to_elsewhere_does_not_lead_to_an_idle_server_here(host, name, find):
    host.scripted(name)

    assert find(host.forward(host.scripted("elsewhere").port)) is None


@pytest.mark.long
def test_a_balancer_leads_to_no_one_server(host, name, find):
    assert find(host.forward(host.scripted(name).port, host.scripted(name).port)) is None


@contextlib.contextmanager
def traffic_to(server, users, turn_s):
    """Keep connections coming and going at a server, as its users would."""
    is_over = threading.Event()

    def use():
        while not is_over.is_set():
            with socket.create_connection(("127.0.0.1", server.port)) as connection:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))  # no TIME_WAIT
                time.sleep(turn_s)

    threads = [threading.Thread(target=use) for _ in range(users)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        is_over.set()
        for thread in threads:
            thread.join()


@pytest.mark.long
@pytest.mark.alone
def test_a_server_that_is_in_use_is_found_and_is_not_taken_for_another(host, name, find):
    busy, idle = host.scripted(name), host.scripted(name)
    to_busy, to_idle = host.forward(busy.port), host.forward(idle.port)

    with traffic_to(busy, users=2, turn_s=0.5):
        assert find(to_busy) == (busy.pid, True)
        assert find(to_idle) == (idle.pid, True)


@pytest.mark.long
@pytest.mark.alone
def test_a_rush_of_users_does_not_hide_a_server_that_was_found_before(host, name, find):
    server, other = host.scripted(name), host.scripted(name)
    published = host.forward(server.port)
    instance = sockets.read_process(server.pid).instance

    with traffic_to(server, users=12, turn_s=0.05), traffic_to(other, users=12, turn_s=0.05):
        assert find(published, found_before=instance) == (server.pid, True)
    assert find(host.forward(other.port), found_before=instance) == (other.pid, True)


@pytest.mark.parametrize(("users", "turn_s"), [(3, 0.1), (6, 0.3), (20, 0.05)])
@pytest.mark.long
@pytest.mark.alone
def test_a_tunnel_does_not_lead_to_a_server_here_that_is_under_heavy_use(host, name, find, users, turn_s):
    busy = host.scripted(name)
    tunnel = host.forward(host.scripted("elsewhere").port)

    with traffic_to(busy, users, turn_s):
        assert find(tunnel) is None


def test_following_a_forwarder_sends_no_request(host, scripted):
    server = scripted()

    found = find_server("127.0.0.1", host.forward(server.server_port).port, lambda each: each.pid == os.getpid())

    assert (found.pid, server.paths) == (os.getpid(), [])


def listener(port, uid=1000):
    return sockets.Socket("0A", "0100007F", port, "00000000:0000", uid, port)


@pytest.mark.parametrize(
    ("options", "ports", "owns_8080"),
    [
        ("", [8080], True),
        ("--port 8080", [8080, 9000], True),
        ("", [8080, 9000], False),  # one of the two is a forwarder's
        ("--port 9000", [8080, 9000], False),
        ("--port 9000", [8080], False),  # the server has not begun to listen
        ("--port 8080 --host 127.0.0.2", [8080, 8080], False),
    ],
)
def test_another_users_server_must_be_shown_to_own_the_port(host, name, options, ports, owns_8080):
    server = sockets.read_process(host.scripted(f"{name} {options}").pid)
    hidden = [*map(listener, ports), listener(7000, uid=1001)]

    assert (sockets._deduced_owner(hidden[0], hidden, [server]) == server) == owns_8080


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="it takes root to act as another user")
def test_a_user_who_may_not_look_into_the_server_is_not_misled_by_a_forwarder(host, name):
    server = host.scripted(f"{name} --port 1")  # it stands for one that is idle on another port
    tunnel = host.forward(host.scripted("elsewhere").port)
    look = f"""
import encodings.idna, os
from ctxcert_agent.processes.address import find_server
os.setuid(65534)
print([find_server("127.0.0.1", port, lambda each: each.runs({name!r})) for port in {[tunnel.port, server.port]}])
"""

    assert host.start(sys.executable, "-c", look)[1] == "[None, None]"
