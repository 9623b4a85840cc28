"""`ctxcert certs rotate-ca`."""

from pathlib import Path

from ctxcert.messages import label
from ctxcert.text.times import format_moment
from ctxcert.v1 import admin_service_pb2 as pb
from ctxcert_cli.connect import admin_client
from ctxcert_cli.terminal.printing import print_json, say

_NEXT = {
    pb.CA_PHASE_STEADY: "To replace it: `ctxcert certs rotate-ca start`.",
    pb.CA_PHASE_STARTED: "Members move to the new CA. Once all have: `ctxcert certs rotate-ca switch`; or `undo`.",
    pb.CA_PHASE_SWITCHED: (
        "Only the new CA is used, so join strings from before the switch no longer work. "
        "Next: `ctxcert certs rotate-ca finish`; or `undo`."
    ),
    pb.CA_PHASE_UNDONE: "Members move back to this CA. Once all have: `ctxcert certs rotate-ca finish`; or `start`.",
}


def rotate_ca(step: str | None, force: bool, state_dir: Path, as_json: bool) -> None:
    request = pb.RotateCaRequest(force=force)
    if step:
        request.step = pb.CaStep.Value(f"CA_STEP_{step.upper()}")
    rotation = admin_client.ask(state_dir, "RotateCa", request, pb.CaRotation)
    if as_json:
        print_json(rotation)
        return
    say(f"Phase: {label(pb.CaPhase, rotation.phase)}.")
    say(f"The aggregator is known by the CA {rotation.pin[:12]}, which ends at {format_moment(rotation.expires_at)}.")
    if rotation.not_moved:
        is_too_late = rotation.phase in (pb.CA_PHASE_STEADY, pb.CA_PHASE_SWITCHED)
        heading = "Locked out" if is_too_late else "Not moved yet"
        say(f"{heading} ({len(rotation.not_moved)}): {', '.join(rotation.not_moved)}")
    if step == "finish":
        say("Take a new backup now. One from before the rotation would bring back a CA that no host trusts.")
    else:
        say(_NEXT[rotation.phase])
