"""The steps that install or uninstall a service. A plan holds only what is still to do, so a second one is empty."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ctxcert.errors import ConfigError
from ctxcert.system.state import NODE_FILE, write_durably
from ctxcert_aggregator.admin.file_names import AUTHORITY_FILE
from ctxcert_cli.services.service import SYSTEM_ROOT, Service, run_program
from ctxcert_cli.services.units import FILES, is_edited, unit_text

_EXAMPLES = {
    "agent": ["agent.toml"],
    "aggregator": ["aggregator.toml", "policy.toml", "alerts.yml"],
}
# The file without which a service cannot run, and the command that makes it and then starts the service.
_NEEDS = {
    "agent": (NODE_FILE, "ctxcert agent join TOKEN"),
    "aggregator": (AUTHORITY_FILE, "ctxcert aggregator init --address HOST"),
}
# Release 0.2.0 had these copied by hand. They would bring a deleted user and state directory back at the next boot.
_BOOT_FILES = ["etc/sysusers.d/ctxcert.conf", "etc/tmpfiles.d/ctxcert.conf"]


@dataclass
class Plan:
    steps: list[tuple[str, Callable[[], object]]] = field(default_factory=list)  # each with its sentence
    notes: list[str] = field(default_factory=list)

    def add(self, sentence: str, function: Callable[..., object], *arguments: object, **options: object) -> None:
        self.steps.append((sentence, partial(function, *arguments, **options)))


def plan_install(service: Service) -> Plan:
    _check_inside_root(service)
    if service.unit.is_symlink() and service.unit.readlink() == Path(os.devnull):
        raise ConfigError(f"{service.name} is masked", f"run `systemctl unmask {service.name}` first")
    plan = Plan()
    _add_user_and_state(plan, service)
    is_changed = bool(plan.steps)
    for name in _EXAMPLES[service.kind]:
        _add_file(plan, _examples_dir(service) / name, (FILES / name).read_text())
    if is_edited(service):
        plan.notes.append(
            f"{service.unit} has changes of your own, so it is kept. To get this release's unit, move the changes "
            f"into `systemctl edit {service.name}`, delete the file and run this command again."
        )
    elif _add_file(plan, service.unit, unit_text(service)):
        is_changed = True
    if not service.is_enabled:
        plan.add(f"Enable {service.name}, so that it starts at boot.", _systemctl, service, "enable")
    _add_start(plan, service, is_changed)
    return plan


def plan_uninstall(service: Service, purge: bool) -> Plan:
    _check_inside_root(service)
    plan = Plan()
    has_unit = service.unit.is_file()
    if service.has_systemd and has_unit:  # also without a process, since it may be between two attempts to start
        plan.add(f"Stop {service.name}.", _systemctl, service, "stop")
    if service.is_enabled:
        plan.add(f"Disable {service.name}.", _systemctl, service, "disable")
    if has_unit and is_edited(service) and not purge:
        plan.notes.append(f"{service.unit} has changes of your own, so it is kept.")
    elif has_unit:
        plan.add(f"Delete {service.unit}.", _delete_unit, service)
    _add_deletions(plan, [_examples_dir(service) / name for name in _EXAMPLES[service.kind]])
    if purge:
        for name in _BOOT_FILES:
            _add_removal_of_lines(plan, service, service.root / name)
        _add_deletions(plan, _data_of(service))
        if service.has_user:
            plan.add(f"Delete the user {service.name}.", _delete_user, service)
    elif kept := [str(path) for path in _data_of(service) if os.path.lexists(path)]:
        plan.notes.append(f"These are kept, with the user {service.name}: {', '.join(kept)}. --purge deletes them.")
    return plan


def _check_inside_root(service: Service) -> None:
    """Refuse an image with a link that is meant for its own root. Followed from here, it leads to this host's files."""
    files = [service.unit, service.state_dir, service.config, *(service.root / name for name in _BOOT_FILES)]
    for folder in [*(path.parent for path in files), _examples_dir(service)]:
        if not Path(os.path.realpath(folder)).is_relative_to(service.root):
            fix = "make that link relative, or run this command inside the image"
            raise ConfigError(f"a link in {folder} leads out of {service.root}", fix)


def _add_user_and_state(plan: Plan, service: Service) -> None:
    root = f"--root={service.root}"
    if not service.has_user:
        plan.add(f"Create the user {service.name}.", _create_user, service)
    lines = _lines_about(service, "ctxcert.tmpfiles")
    if not service.state_dir.exists():
        sentence = f"Create {service.state_dir}, for {service.name} alone."
    elif not _has_chosen_owner(service):
        sentence = f"Give {service.state_dir} to {service.name}."
    else:
        return
    plan.add(sentence, run_program, "systemd-tmpfiles", root, "--create", "-", stdin=lines)


def _has_chosen_owner(service: Service) -> bool:
    """Return False if the state belongs to root, or if the service's user was deleted and it belongs to nobody."""
    owner = service.state_dir.stat().st_uid
    return owner != 0 and (service.has_user or owner in service.user_ids().values())


def _add_file(plan: Plan, path: Path, text: str) -> bool:
    """Add a step that writes a file, unless it has this text already. Return whether one was added."""
    if path.exists() and path.read_bytes() == text.encode():
        return False
    plan.add(f"Write {path}.", _write, path, text)
    return True


def _add_start(plan: Plan, service: Service, is_changed: bool) -> None:
    needed_file, command = _NEEDS[service.kind]
    started = service.running_since()
    if started is not None:
        if is_changed or started < _last_change(service):
            plan.add(f"Restart {service.name}, so that it runs what is installed now.", _start, service, "restart")
    elif not os.path.lexists(service.state_dir / needed_file):
        plan.notes.append(f"Next: run `{command}`.")
    elif service.has_systemd:
        plan.add(f"Start {service.name}.", _start, service, "start")
    else:
        plan.notes.append(f"systemd is not running here, so {service.name} starts at the next boot.")


def _add_deletions(plan: Plan, paths: list[Path]) -> None:
    for path in paths:
        if os.path.lexists(path):
            plan.add(f"Delete {path}.", _delete, path)
        if path.is_symlink():
            plan.notes.append(f"{path} is only a link, so {path.readlink()} is kept.")


def _add_removal_of_lines(plan: Plan, service: Service, path: Path) -> None:
    """Take a service out of a file that also has the other service's lines, and perhaps the operator's."""
    if not path.is_file():
        return
    lines = path.read_text(errors="surrogateescape").splitlines(keepends=True)
    others = [line for line in lines if service.name not in line.split()]
    if all(line.isspace() or line.startswith("#") for line in others):
        plan.add(f"Delete {path}.", _delete, path)
    elif others != lines:
        plan.add(f"Delete the lines about {service.name} from {path}.", _write, path, "".join(others))


def _last_change(service: Service) -> float:
    """Return when ctxcert or the unit was last installed. A package's files keep the mtime of its build."""
    return max(Path(__file__).stat().st_ctime, service.unit.stat().st_ctime)


def _examples_dir(service: Service) -> Path:
    return service.config.with_name("examples")


def _data_of(service: Service) -> list[Path]:
    drop_ins = service.unit.with_suffix(".service.d")
    return [service.state_dir, service.config, service.config.with_suffix(".env"), drop_ins]


def _lines_about(service: Service, name: str) -> str:
    """Return one service's lines from a file that has those of both."""
    lines = (FILES / name).read_text().splitlines(keepends=True)
    return "".join(line for line in lines if service.name in line.split())


def _create_user(service: Service) -> None:
    (service.root / "etc").mkdir(exist_ok=True)
    run_program("systemd-sysusers", f"--root={service.root}", "-", stdin=_lines_about(service, "ctxcert.sysusers"))


def _delete_user(service: Service) -> None:
    prefix = [] if service.root == SYSTEM_ROOT else ["--prefix", str(service.root)]
    run_program("userdel", *prefix, service.name)


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_durably(path, text.encode(errors="surrogateescape"), 0o644)


def _delete(path: Path) -> None:
    """Delete a file, a link or a whole folder, and then the folders of ours that this leaves empty."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()
    for folder in path.parents:
        if folder.name not in ("examples", "ctxcert") or folder.is_symlink() or any(folder.iterdir()):
            break
        folder.rmdir()


def _delete_unit(service: Service) -> None:
    service.unit.unlink()
    if service.has_systemd:
        run_program("systemctl", "daemon-reload")


def _systemctl(service: Service, verb: str) -> None:
    root = [] if service.root == SYSTEM_ROOT else [f"--root={service.root}"]
    run_program("systemctl", *root, verb, service.unit.name)


def _start(service: Service, verb: str) -> None:
    run_program("systemctl", "daemon-reload")
    service.start(verb)
