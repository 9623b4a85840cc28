"""What `make release` builds, on a clean Debian with a real systemd, no network and no checkout.

These need root, systemd-nspawn, the real contenox in CONTENOX_BIN, and a root in CTXCERT_DEBIAN_ROOT. The root is not
changed. CONTRIBUTING.md says how to make one.
"""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ctxcert import __version__
from tests.released.source import released_source
from tests.support.command import DECLARED_TOML, WITH_QUALITY, wait_until, write_policy
from tests.support.debian_host import DebianHost
from tests.support.tools import need

ROOT = Path(__file__).parents[2]
DEBIAN_ROOT = os.environ.get("CTXCERT_DEBIAN_ROOT")
CONTENOX = os.environ.get("CONTENOX_BIN")

pytestmark = [
    pytest.mark.long,
    pytest.mark.alone,  # two containers would share their control groups
    pytest.mark.timeout(1200),
    pytest.mark.skipif(not (DEBIAN_ROOT and CONTENOX), reason="CTXCERT_DEBIAN_ROOT or CONTENOX_BIN is not set"),
    pytest.mark.skipif(os.geteuid() != 0, reason="only root can boot a container"),
]

SERVICES = "ctxcert-aggregator ctxcert-agent"
UNITS = [f"/etc/systemd/system/{name}.service" for name in SERVICES.split()]
DATA = ["/var/lib/ctxcert-aggregator/ctxcert.db", "/var/lib/ctxcert-agent/node.json", "/etc/ctxcert/agent.toml"]
JOIN = 'ctxcert agent join "$(ctxcert token create)" --url "$(cat /tmp/backend-url)"'
INSTALL_PACKAGE = "apt-get install --yes --quiet /media/dist/*.deb"
BACKEND = """
import pathlib, threading
from tests.support.scripted import Scripted
pathlib.Path("/tmp/backend-url").write_text(Scripted(decode_ms=2).url)
threading.Event().wait()
"""
READER = """
import ctxcert, re, sys, time
for _ in range(600):
    advice = ctxcert.Client(socket="/run/ctxcert/agent.sock").context("sha256:00", backend="llama-server")
    if re.search(sys.argv[1], f"{advice.state}: {advice.reason}"):
        print(advice.tokens)
        sys.exit()
    time.sleep(1)
sys.exit(f"still {advice.state}: {advice.reason}")
"""


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    """Return a folder with the release, contenox, a scripted backend and a policy."""
    folder = tmp_path_factory.mktemp("media")
    folder.chmod(0o755)
    subprocess.run([sys.executable, ROOT / "tools/build_release.py", folder / "dist"], check=True)
    shutil.copy(CONTENOX, folder / "contenox")
    (folder / "tests/support").mkdir(parents=True)
    for name in ("scripted.py", "dialects.py", "explanations.py"):
        shutil.copy(ROOT / "tests/support" / name, folder / "tests/support")
    (folder / "llama-server").write_text(BACKEND)
    (folder / "reader.py").write_text(READER)
    write_policy(folder, WITH_QUALITY)
    return folder


@pytest.fixture
def debian(media):
    """Return a host that has only contenox, and a backend that another user runs."""
    host = DebianHost(need("systemd-nspawn"), DEBIAN_ROOT, media)
    try:
        host.wait_for_boot()
        assert host.run("ls /sys/class/net").split() == ["lo"]
        host.run("install /media/contenox /usr/local/bin/; useradd dana")
        host.run("systemd-run --unit=backend --uid=dana python3 /media/llama-server")
        wait_until(lambda: host.existing("/tmp/backend-url"))
        yield host
        print(host.attempt("journalctl --unit='ctxcert-*' --lines=60").stdout)  # shown when the test has failed
    finally:
        host.close()


def download(media, *requirements):
    """Put more wheels where the host's pip will look."""
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", "--dest", media / "wheels"]
    subprocess.run([*pip, "--constraint", ROOT / "constraints.txt", *requirements], check=True)


def let_pip_work_offline(host):
    host.run("tar -xf /media/dist/*.tar.gz -C /srv")
    links = f"/media/wheels /srv/ctxcert-{__version__}/wheels"
    host.run("cat > /etc/pip.conf", stdin=f"[global]\nno-index = true\nfind-links = {links}\n")


def set_up_fleet(host):
    host.run("umask 077; ctxcert aggregator install; ctxcert aggregator init --address 127.0.0.1")
    host.run("ctxcert policy apply /media/policy.toml")
    assert "Next: run `ctxcert agent join TOKEN`." in host.run("umask 077; ctxcert agent install")
    assert host.attempt("ctxcert agent join ctxcert://wrong").returncode == 2
    assert host.attempt("systemctl is-active ctxcert-agent").stdout == "inactive\n"
    assert host.run(JOIN).endswith("ctxcert-agent is running.\n")
    declare_facts(host)


def declare_facts(host, more=""):
    """Declare what cannot be read from a scripted backend, so that its record can be a certificate."""
    host.run("cat >> /etc/ctxcert/agent.toml; systemctl restart ctxcert-agent", stdin=f"{DECLARED_TOML}\n{more}")


def wait_for_answer(host, pattern):
    """Wait until a user without any rights gets such a state and reason from the socket, and return the tokens."""
    return int(host.run(f"runuser -u nobody -- /opt/ctxcert/bin/python /media/reader.py '{pattern}'"))


def wait_for_record(host):
    """Wait for a first record through contenox. The tier is confirmed only later, so it may still be provisional."""
    wait_for_answer(host, "^(provisional|certified): .*1k tokens.*contenox caller")


def processes(host):
    return host.run(f"systemctl is-active {SERVICES}; systemctl show --property=MainPID {SERVICES}").split()


def assert_all_restarted(host, before):
    assert set(processes(host)) & set(before) == {"active"}


def assert_nothing_is_left(host):
    assert host.run("find /etc /run /var/lib /usr/bin /usr/local -name '*ctxcert*'") == ""
    assert "ctxcert" not in host.run("cat /etc/passwd /etc/group; systemctl list-units --all 'ctxcert*'")


def test_the_bundle_reaches_a_certificate_upgrades_and_uninstalls(debian):
    debian.run("dpkg --purge python3-venv python3.11-venv python3-pip-whl")
    debian.run("tar -xf /media/dist/*.tar.gz -C /srv; umask 077; /srv/ctxcert-*/install.sh")
    set_up_fleet(debian)
    assert wait_for_answer(debian, "^certified") == 1024
    before = processes(debian)

    assert debian.run("ctxcert agent install; ctxcert aggregator install").count("Nothing was changed.") == 2
    assert processes(debian) == before

    debian.run("/srv/ctxcert-*/install.sh; ctxcert aggregator install; ctxcert agent install")
    assert_all_restarted(debian, before)

    debian.run("ctxcert agent uninstall")
    assert debian.existing(*UNITS, *DATA, "/run/ctxcert") == [UNITS[0], *DATA]
    assert "Start ctxcert-agent." in debian.run("ctxcert agent install")
    assert wait_for_answer(debian, "^certified") == 1024

    debian.run("ctxcert agent uninstall --purge; ctxcert aggregator uninstall --purge; rm /usr/local/bin/ctxcert")
    assert_nothing_is_left(debian)


def test_the_package_reaches_a_record_upgrades_and_is_removed(debian):
    debian.run(INSTALL_PACKAGE)
    assert debian.existing(*UNITS) == []
    set_up_fleet(debian)
    wait_for_record(debian)
    assert debian.run("dpkg --verify ctxcert") == ""
    assert "belongs to the Debian package" in debian.attempt("tar -xf /media/dist/*.gz; ./ctxcert-*/install.sh").stderr
    before = processes(debian)

    debian.run("dpkg --install /media/dist/*.deb")
    assert_all_restarted(debian, before)
    wait_for_record(debian)

    debian.run("apt-get remove --yes --quiet ctxcert")
    assert debian.existing("/opt", "/opt/ctxcert", "/usr/bin/ctxcert", "/run/ctxcert", *UNITS, *DATA) == ["/opt", *DATA]

    debian.run("apt-get purge --yes --quiet ctxcert")
    assert debian.existing(*DATA) == DATA


def test_the_package_takes_over_a_fleet_of_release_0_2_0(debian, media):
    also = ["docs", "systemd", "pyproject.toml", "constraints.txt", "README.md"]
    checkout = released_source(media / "0.2.0", also=also).folder
    (checkout / "policy").mkdir()
    write_policy(checkout / "policy", WITH_QUALITY | {"least_load_s": None})
    download(media, "hatchling")
    let_pip_work_offline(debian)
    guide = re.search(r"```sh\n(.*?)```", (checkout / "docs/install.md").read_text(), re.S)[1]
    debian.run(f"cd /media/0.2.0\n{guide}")
    debian.run("ctxcert aggregator init --address 127.0.0.1; systemctl enable --now ctxcert-aggregator")
    debian.run(f"ctxcert policy apply /media/0.2.0/policy/policy.toml; {JOIN}; systemctl enable --now ctxcert-agent")
    declare_facts(debian, "raw = true")  # on Python 3.11.2, the tap of 0.2.0 loses contenox's first request
    wait_for_answer(debian, "^provisional")
    [node] = debian.json("ctxcert nodes list --json")["nodes"]
    assert node["version"] == "0.2.0"
    debian.run(f"ctxcert nodes pause {node['name']}")  # so that the record below can only be the old one
    before = processes(debian)

    debian.run(INSTALL_PACKAGE)

    assert_all_restarted(debian, before)
    assert debian.run("ctxcert --version").split()[-1] == __version__
    assert debian.run(f"head --lines=1 {' '.join(UNITS)}").count("# Written by ctxcert") == 2
    wait_until(lambda: debian.json("ctxcert nodes list --json")["nodes"][0]["version"] == __version__)
    wait_for_answer(debian, "^provisional")
    debian.run("sed -i '/^raw/d' /etc/ctxcert/agent.toml; systemctl restart ctxcert-agent")
    debian.run(f"ctxcert nodes resume {node['name']}")
    wait_for_record(debian)

    debian.run("apt-get remove --yes --quiet ctxcert")
    assert debian.existing(*UNITS, *DATA) == DATA

    debian.run(f"{INSTALL_PACKAGE}; ctxcert agent uninstall --purge; ctxcert aggregator uninstall --purge")
    debian.run("apt-get purge --yes --quiet ctxcert")
    assert debian.run("ls /opt").split() == ["ctxcert.before-package"]
    assert_nothing_is_left(debian)


def test_a_package_whose_program_is_broken_can_be_purged_and_deletes_no_data(tmp_path):
    tree = tmp_path / "package"
    for folder in ("DEBIAN", "opt/ctxcert/lib"):
        (tree / folder).mkdir(parents=True)
    control = "Package: ctxcert\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: only the scripts\n"
    (tree / "DEBIAN/control").write_text(control)
    for script in ("preinst", "prerm", "postrm"):
        Path(shutil.copy(ROOT / "deploy/debian" / script, tree / "DEBIAN")).chmod(0o755)
    subprocess.run(["dpkg-deb", "--build", tree, tmp_path / "ctxcert.deb"], check=True)
    shutil.copytree(ROOT / "systemd", tmp_path / "systemd")
    with contextlib.closing(DebianHost(need("systemd-nspawn"), DEBIAN_ROOT, tmp_path)) as host:
        host.wait_for_boot()
        host.run("cp /media/systemd/*.service /etc/systemd/system; systemd-sysusers /media/systemd/ctxcert.sysusers")
        host.run(f"for path in {' '.join(DATA)}; do install -D /dev/null $path; done; dpkg -i /media/ctxcert.deb")

        said = host.run("dpkg --purge ctxcert")

        assert host.existing("/opt/ctxcert", *DATA) == DATA
        assert host.run(f"getent passwd {SERVICES}")
        assert "/var/lib/ctxcert-aggregator" in said


def test_the_ansible_role_joins_a_host_and_then_changes_nothing(debian, media):
    shutil.copytree(ROOT / "deploy/ansible", media / "role/deploy/ansible")
    shutil.copy(ROOT / "constraints.txt", media / "role")
    download(media, "ansible-core")
    let_pip_work_offline(debian)
    debian.run("python3 -m venv /srv/ansible; /srv/ansible/bin/pip install --quiet --no-compile ansible-core")
    debian.run("/srv/ctxcert-*/install.sh /srv/aggregator; ln -s /srv/aggregator/bin/ctxcert /usr/bin/")
    debian.run("ctxcert aggregator init --address 127.0.0.1; ctxcert aggregator install")  # this order works too
    debian.run("ctxcert policy apply /media/policy.toml")
    facts = dict(re.findall(r'facts\.(\w+) = "(.*)"', DECLARED_TOML))
    variables = {
        "ctxcert_wheel": f"/media/dist/ctxcert-{__version__}-py3-none-any.whl",
        "ctxcert_token": debian.run("ctxcert token create").strip(),
        "ctxcert_backends": [{"url": debian.run("cat /tmp/backend-url"), "facts": facts}],
    }
    debian.run("cat > /srv/vars.json", stdin=json.dumps(variables))
    play = (
        "/srv/ansible/bin/ansible-playbook -i gpu-1, -c local -e @/srv/vars.json /media/role/deploy/ansible/agents.yml"
    )

    debian.run(play)
    wait_for_record(debian)
    before = processes(debian)

    assert "changed=0" in debian.run(play)
    assert processes(debian) == before
