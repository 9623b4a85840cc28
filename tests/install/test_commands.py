"""`install` and `uninstall`, on a scratch root. test_debian.py has them under a running systemd."""

import os
import shutil
import stat
import subprocess
import zipfile
from pathlib import Path

import pytest

from ctxcert import __version__
from ctxcert.errors import ConfigError
from ctxcert_cli.services import units
from ctxcert_cli.services.service import Service
from tests.released.source import released_source

ROOT = Path(__file__).parents[2]
KINDS = ["agent", "aggregator"]


@pytest.fixture
def root(tmp_path):
    if os.geteuid() != 0 or not shutil.which("systemd-sysusers"):
        pytest.skip("this needs root, and systemd's programs")
    umask = os.umask(0o077)
    (tmp_path / "root").mkdir()
    yield tmp_path / "root"
    os.umask(umask)


@pytest.fixture
def change(run, root):
    """Return a function that runs a command on the scratch root, and gives what it printed."""

    def run_on_root(*words):
        status, said = run(*words, "--root", root)
        assert status == 0, said
        return said

    return run_on_root


def snapshot(root):
    return {path: (path.lstat().st_ino, path.lstat().st_ctime_ns) for path in root.rglob("*")}


def users(root):
    return {line.split(":")[0]: int(line.split(":")[2]) for line in (root / "etc/passwd").read_text().splitlines()}


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("kind", KINDS)
def test_install_takes_the_steps_of_its_dry_run_and_then_has_none_left(change, root, kind):
    service = Service(kind, root)

    planned = change(kind, "install", "--dry-run")
    assert snapshot(root) == {}
    done = change(kind, "install")
    before = snapshot(root)

    assert planned.splitlines()[1:] == done.splitlines()
    assert users(root) == {service.name: service.state_dir.stat().st_uid}
    assert [mode(path) for path in (service.state_dir, service.config.parent, service.unit)] == [0o700, 0o755, 0o644]
    assert service.unit.read_text().endswith((ROOT / "systemd" / service.unit.name).read_text())
    assert (root / "etc/systemd/system/multi-user.target.wants" / service.unit.name).is_symlink()
    assert "Nothing was changed." in change(kind, "install")
    assert snapshot(root) == before


def test_state_that_root_made_first_is_given_to_the_service_and_another_owner_keeps_it(change, root):
    service = Service("agent", root)
    service.state_dir.mkdir(parents=True)
    (service.state_dir / "node.json").write_text("{}")

    assert "starts at the next boot" in change("agent", "install")
    assert (service.state_dir / "node.json").stat().st_uid == users(root)["ctxcert-agent"]

    os.chown(service.state_dir, 1234, 1234)
    change("agent", "install")
    assert service.state_dir.stat().st_uid == 1234


def test_a_first_install_leaves_the_state_of_a_service_that_runs_as_another_user(change, root):
    service = Service("agent", root)
    service.state_dir.mkdir(parents=True)
    (root / "etc").mkdir()
    (root / "etc/passwd").write_text("dana:x:1234:1234::/home/dana:/bin/sh\n")
    os.chown(service.state_dir, 1234, 1234)

    change("agent", "install")

    assert service.state_dir.stat().st_uid == 1234


def test_only_a_purge_touches_the_boot_files_of_release_0_2_0_and_it_takes_only_its_own_lines(change, root):
    users_file = root / "etc/sysusers.d/ctxcert.conf"
    folders_file = root / "etc/tmpfiles.d/ctxcert.conf"
    own_line = "m dana render\n"
    for path, name in ((users_file, "ctxcert.sysusers"), (folders_file, "ctxcert.tmpfiles")):
        path.parent.mkdir(parents=True)
        shutil.copy(ROOT / "systemd" / name, path)
    users_file.write_text(users_file.read_text() + own_line)
    before = [users_file.read_text(), folders_file.read_text()]

    change("agent", "uninstall")
    assert [users_file.read_text(), folders_file.read_text()] == before

    change("agent", "uninstall", "--purge")
    for text in (users_file.read_text(), folders_file.read_text()):
        assert "ctxcert-aggregator" in text
        assert "ctxcert-agent" not in text

    change("aggregator", "uninstall", "--purge")
    assert users_file.read_text().endswith(own_line)
    assert not folders_file.exists()


@pytest.mark.parametrize("linked", ["var/lib", "etc/ctxcert", "etc/systemd/system", "etc/tmpfiles.d"])
@pytest.mark.parametrize("words", [["install"], ["uninstall", "--purge"]])
def test_a_link_that_leads_out_of_an_image_is_refused(run, root, tmp_path, linked, words):
    outside = tmp_path / "outside"
    (outside / "ctxcert-agent").mkdir(parents=True)
    (outside / "agent.toml").touch()
    (root / linked).parent.mkdir(parents=True)
    (root / linked).symlink_to(outside)
    before = snapshot(tmp_path)

    status, said = run("agent", *words, "--root", root)

    assert snapshot(tmp_path) == before
    assert status == 2
    assert f"leads out of {root}" in said


def test_a_purge_says_that_it_leaves_the_data_behind_a_link(change, root):
    data = root / "srv/fleet"
    data.mkdir(parents=True)
    (root / "var/lib").mkdir(parents=True)
    Service("aggregator", root).state_dir.symlink_to("../../srv/fleet")

    assert "is only a link, so ../../srv/fleet is kept" in change("aggregator", "uninstall", "--purge")
    assert data.exists()


def test_uninstall_keeps_the_data_unless_asked_and_leaves_the_other_service(change, root):
    agent = Service("agent", root)
    change("aggregator", "install")
    others = set(root.rglob("*ctxcert*")) | set((root / "etc/ctxcert").rglob("*"))
    change("agent", "install")
    data = [agent.state_dir / "node.json", agent.config, agent.config.with_name("agent.env")]
    for path in data:
        path.write_text("kept")
    before = snapshot(root)

    assert f"Delete {agent.state_dir}." in change("agent", "uninstall", "--purge", "--dry-run")
    assert snapshot(root) == before

    assert "--purge deletes them" in change("agent", "uninstall")
    assert not agent.unit.exists()
    assert [path.read_text() for path in data] == ["kept"] * 3
    assert "ctxcert-agent" in users(root)
    assert "Nothing was changed." in change("agent", "uninstall")

    change("agent", "uninstall", "--purge")
    assert set(root.rglob("*ctxcert*")) | set((root / "etc/ctxcert").rglob("*")) == others
    assert list(users(root)) == ["ctxcert-aggregator"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_unit_of_release_0_2_0_is_replaced(change, root, tmp_path, kind):
    service = Service(kind, root)
    service.unit.parent.mkdir(parents=True)
    shutil.copy(released_source(tmp_path, also=["systemd"]).folder / "systemd" / service.unit.name, service.unit)

    assert f"Write {service.unit}." in change(kind, "install")


def test_a_unit_that_another_release_wrote_is_replaced(change, root, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(units, "_packaged_unit", lambda service: "[Install]\nWantedBy=multi-user.target\n")
        change("agent", "install")

    change("agent", "install")

    assert "ExecStart=" in Service("agent", root).unit.read_text()


def test_an_edited_unit_outlasts_install_and_uninstall(change, root):
    unit = Service("agent", root).unit
    change("agent", "install")
    edited = unit.read_text().replace("User=ctxcert-agent", "User=dana")
    unit.write_text(edited)

    assert "has changes of your own" in change("agent", "install")
    assert "has changes of your own" in change("agent", "uninstall")
    assert unit.read_text() == edited


def test_a_masked_service_is_refused(run, root):
    unit = Service("agent", root).unit
    unit.parent.mkdir(parents=True)
    unit.symlink_to(os.devnull)

    status, said = run("agent", "install", "--root", root)

    assert (status, said) == (2, "ctxcert-agent is masked; run `systemctl unmask ctxcert-agent` first")


def test_an_install_that_broke_off_names_the_cause_and_can_be_finished(run, change, root):
    (root / "etc").mkdir()
    (root / "etc/ctxcert").touch()

    status, said = run("agent", "install", "--root", root)
    assert status == 3
    assert f"cannot use {root}/etc/ctxcert/examples: Not a directory" in said

    (root / "etc/ctxcert").unlink()
    assert "Create the user" not in change("agent", "install")
    assert Service("agent", root).is_enabled


def test_another_user_than_root_can_only_see_the_steps(run, change, root, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)

    status, said = run("agent", "install", "--root", root)

    assert (status, said.split(";")[0]) == (2, "only root can change a service")
    assert "Create the user" in change("agent", "install", "--dry-run")
    assert snapshot(root) == {}


@pytest.mark.parametrize(("name", "words"), [("bin", "its sandbox hides /tmp"), ("100% bin", "mean something else")])
def test_a_program_that_the_service_could_not_run_is_refused(folder, monkeypatch, name, words):
    (folder / name).mkdir()
    (folder / name / "ctxcert").touch()
    monkeypatch.setattr(units.sysconfig, "get_path", lambda _: str(folder / name))

    with pytest.raises(ConfigError, match=words):
        units.unit_text(Service("agent"))


@pytest.mark.long
def test_the_wheel_carries_the_units_and_examples(installed):
    sources = [path for folder in ("systemd", "deploy") for path in (ROOT / folder).iterdir() if path.is_file()]

    with zipfile.ZipFile(installed.wheel) as wheel:
        carried = [wheel.read(f"ctxcert_cli/services/files/{path.name}") for path in sources]

    assert carried == [path.read_bytes() for path in sources]


@pytest.mark.long
def test_the_installed_wheel_needs_no_checkout(installed, root):
    python = [
        installed.bin / "python",
        "-c",
        "import ctxcert, ctxcert_cli; print(ctxcert.__file__, ctxcert_cli.__file__)",
    ]
    files = subprocess.check_output(python, cwd=root, env=installed.environment(), text=True).split()

    result = installed.ctxcert("aggregator", "install", "--root", root, cwd=root)

    assert [Path(file).is_relative_to(installed.bin.parent) for file in files] == [True, True]
    assert installed.wheel.name == f"ctxcert-{__version__}-py3-none-any.whl"
    assert result.status == 0, result.stderr
    assert (root / "etc/ctxcert/examples/policy.toml").read_text() == (ROOT / "deploy/policy.toml").read_text()
