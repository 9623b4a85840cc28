"""Build the wheel, the offline bundle and the Debian package into a folder. `make release` runs this.

The bundle and the package hold compiled libraries, so they fit this Python's version and this machine's architecture.
"""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from ctxcert import __version__

ROOT = Path(__file__).parents[1]
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
PREFIX = Path("/opt/ctxcert")


def main(out: Path) -> None:
    if not shutil.which("dpkg-deb"):
        sys.exit("The Debian package needs dpkg-deb. For the wheel alone, run `python -m build --wheel`.")
    os.umask(0o022)
    out.mkdir(parents=True, exist_ok=True)
    wheel = build_wheel(out)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        wheels = download_libraries(wheel, scratch / "wheels")
        built = [wheel, build_bundle(wheels, scratch / "bundle", out), build_package(wheels, scratch / "package", out)]
    sums = [f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n" for path in built]
    (out / "SHA256SUMS").write_text("".join(sums))
    for path in built:
        print(path)


def build_wheel(out: Path) -> Path:
    run(sys.executable, "-m", "build", "--quiet", "--wheel", "--no-isolation", "--outdir", out, ROOT)
    return out / f"ctxcert-{__version__}-py3-none-any.whl"


def download_libraries(wheel: Path, folder: Path) -> list[Path]:
    """Return the wheel with those of its libraries. PostgreSQL's is among them, since it cannot be added offline."""
    pins = ["--constraint", ROOT / "constraints.txt"]
    run(*PIP, "download", "--only-binary=:all:", *pins, "--dest", folder, f"{wheel}[postgres]")
    return sorted(folder.glob("*.whl"))


def build_bundle(wheels: list[Path], folder: Path, out: Path) -> Path:
    run(*PIP, "download", "--only-binary=:all:", "--dest", folder / "wheels", "pip")
    for wheel in wheels:
        shutil.copy(wheel, folder / "wheels")
    values = {"PYTHON": PYTHON, "SYSTEM": sys.platform, "MACHINE": platform.machine()}
    fill_in(ROOT / "deploy/bundle/install.sh", folder / "install.sh", values, mode=0o755)
    bundle = out / f"ctxcert-{__version__}-py{PYTHON}-{sys.platform}-{platform.machine()}.tar.gz"
    with tarfile.open(bundle, "w:gz", compresslevel=1) as archive:  # wheels are compressed already
        archive.add(folder, f"ctxcert-{__version__}", filter=owned_by_root)
    return bundle


def owned_by_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = "root"
    return member


def build_package(wheels: list[Path], tree: Path, out: Path) -> Path:
    make_environment(wheels, tree / PREFIX.relative_to("/"))
    (tree / "usr/bin").mkdir(parents=True)
    (tree / "usr/bin/ctxcert").symlink_to(PREFIX / "bin/ctxcert")
    files = sorted(path for path in tree.rglob("*") if path.is_file() and not path.is_symlink())
    architecture = subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()
    values = {
        "VERSION": __version__,
        "ARCHITECTURE": architecture,
        "PYTHON": PYTHON,
        "GLIBC": platform.libc_ver()[1],  # pip chose the wheels for this one
        "SIZE_KIB": str(sum(path.stat().st_size for path in files) // 1024),
    }
    control = tree / "DEBIAN"
    control.mkdir()
    fill_in(ROOT / "deploy/debian/control", control / "control", values, mode=0o644)
    for script in ("preinst", "postinst", "prerm", "postrm"):
        fill_in(ROOT / "deploy/debian" / script, control / script, values, mode=0o755)
    sums = [f"{hashlib.md5(path.read_bytes()).hexdigest()}  {path.relative_to(tree)}\n" for path in files]
    (control / "md5sums").write_text("".join(sums))
    package = out / f"ctxcert_{__version__}_{architecture}.deb"
    run("dpkg-deb", "--root-owner-group", "-Zgzip", "-z6", "--build", tree, package)
    return package


def make_environment(wheels: list[Path], folder: Path) -> None:
    """Make a virtual environment that will work at PREFIX, on Debian's Python. `venv` would tie it to this machine."""
    libraries = folder / f"lib/python{PYTHON}/site-packages"
    run(*PIP, "install", "--no-index", "--no-deps", "--no-compile", "--target", libraries, *wheels)
    for origin in libraries.glob("*.dist-info/direct_url.json"):  # these name the scratch folder
        origin.unlink()
    (folder / "pyvenv.cfg").write_text("home = /usr/bin\ninclude-system-site-packages = false\n")
    (folder / "bin").mkdir()
    (folder / "bin/python").symlink_to(f"/usr/bin/python{PYTHON}")
    command = folder / "bin/ctxcert"
    command.write_text(f"#!{PREFIX}/bin/python\nfrom ctxcert_cli.main import main\n\nmain()\n")
    command.chmod(0o755)
    shutil.rmtree(libraries / "bin")


def fill_in(template: Path, target: Path, values: dict[str, str], mode: int) -> None:
    """Copy a file, with each @NAME@ replaced by its value."""
    text = template.read_text()
    for name, value in values.items():
        text = text.replace(f"@{name}@", value)
    target.write_text(text)
    target.chmod(mode)


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
