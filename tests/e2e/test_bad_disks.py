"""Both daemons on a disk that is full or read-only. Exit status 2 would keep systemd from trying again."""

import contextlib
import shutil
import subprocess

import pytest

from tests.support.command import ctxcert, wait_until
from tests.support.disk import small_disk

pytestmark = pytest.mark.long


@pytest.fixture
def disk(folder):
    with contextlib.ExitStack() as stack:
        try:
            fill, free = stack.enter_context(small_disk(folder / "disk"))
        except PermissionError as error:
            pytest.skip(str(error))
        yield folder / "disk", fill, free


def move_to(service, path):
    service.state = shutil.move(service.state, path / "state")
    service.where = ["--config", service.config, "--state-dir", service.state]


def remount(path, options):
    subprocess.run(["mount", "-o", f"remount,{options}", path], check=True)


def assert_blames_the_disk(service, path, problem):
    result = ctxcert(service.kind, "run", *service.where)
    assert result.status == 3, result.stderr
    assert f"the disk at {path} {problem}" in result.stderr
    assert "move it away" not in result.stderr


def test_the_aggregator_names_the_disk_and_starts_once_that_is_fixed(fleet, disk):
    path, fill, free = disk
    fleet.start()
    fleet.aggregator.stop()
    move_to(fleet.aggregator, path)

    remount(path, "ro")
    assert_blames_the_disk(fleet.aggregator, path, "is read-only")
    remount(path, "rw")
    fill()
    assert_blames_the_disk(fleet.aggregator, path, "is full")
    free()

    fleet.start_aggregator()
    assert fleet.token()


def test_the_agent_names_the_disk_unless_it_can_still_serve(fleet, disk, scripted):
    path, fill, _ = disk
    fleet.start()
    agent = fleet.agent("a", scripted().url)
    move_to(agent, path)

    remount(path, "ro")
    assert_blames_the_disk(agent, path, "is read-only")
    remount(path, f"rw,nr_inodes={len(list(path.rglob('*'))) + 1}")
    assert_blames_the_disk(agent, path, "is full")
    remount(path, "nr_inodes=1000")
    fill()

    agent.start()
    wait_until(lambda: "hindered" in [flag.code for flag in fleet.node("a").flags])
    assert agent.said("serving certificates")
