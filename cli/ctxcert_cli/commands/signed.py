"""The `ctxcert certs` commands that deal in signatures."""

from datetime import UTC, datetime
from pathlib import Path

import click

from ctxcert_cli.commands.admin_options import NUMBER, admin_options
from ctxcert_cli.commands.pick import nearest_source

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_FOLDER = click.Path(file_okay=False, readable=False, path_type=Path)


@click.command(epilog="Example: ctxcert certs export 42 --output 42.json")
@click.argument("number", type=NUMBER)
@click.option("--output", type=click.Path(dir_okay=False, path_type=Path), help="The file to write. [default: stdout]")
@click.option("--state-dir", type=_FOLDER, help="That of an aggregator, an admin's login or `ctxcert certify`.")
def export(number: int, output: Path | None, state_dir: Path | None) -> None:
    """Write a record with all of its evidence, signed."""
    from ctxcert.v1.admin_service_pb2 import ExportCertificateRequest
    from ctxcert.v1.bundle_pb2 import Bundle
    from ctxcert_aggregator.admin.bundles import as_text
    from ctxcert_cli.connect import reader
    from ctxcert_cli.connect.admin_client import ask
    from ctxcert_cli.terminal.output import write

    place = state_dir or nearest_source(agents=False)
    if reader.is_own_store(place):
        from ctxcert_aggregator.store import audit, exports, keys

        act = audit.Act(datetime.now(UTC))
        bundle = reader.in_own_store(place, lambda store: exports.bundle(store, number, keys.NO_SECRET, act))
    else:
        bundle = ask(place, "ExportCertificate", ExportCertificateRequest(sequence=number), Bundle)
    if output is None:
        click.echo(as_text(bundle), nl=False)
        return
    write(output, as_text(bundle))
    click.echo(f"Wrote {output}. `ctxcert certs keys` prints the keys that check it.", err=True)


@click.command(
    epilog="""\b
Example: ctxcert certs verify 42.json --keys keys.pem

Exit status: 0 it holds, 1 it is refused or has ended, 2 wrong usage."""
)
@click.argument("file", type=_FILE)
@click.option("--keys", type=_FILE, required=True, help="The signing keys to trust, from `ctxcert certs keys`.")
def verify(file: Path, keys: Path) -> None:
    """Check an exported record offline: its signatures, and that its evidence leads to its verdict."""
    from ctxcert.facts import text_of
    from ctxcert.text.times import format_moment
    from ctxcert.trust import signing
    from ctxcert_aggregator.admin import bundles
    from ctxcert_cli.connect.admin_client import say

    verified = bundles.verify(bundles.read_bundle(file), signing.load_keys(keys))
    record, dossier = verified.record, verified.dossier
    what = f"Certificate {record.sequence} ({text_of(record.cell.facts, 'model_name')} on {record.node})"
    say(f"{what} is signed by a trusted key, and its {len(dossier.samples)} samples lead to the same verdict.")
    if why := bundles.why_ended(verified, datetime.now(UTC)):
        raise signing.Untrusted(f"certificate {record.sequence} no longer holds: {why}")
    say(record.summary)
    exported, expires = format_moment(dossier.exported_at), format_moment(record.expires_at)
    say(f"It was valid at {exported} and expires at {expires}. A revocation in between cannot be seen from here.")


@click.command(name="keys", epilog="Example: ctxcert certs keys > keys.pem")
@click.option("--state-dir", type=_FOLDER, help="That of an agent, an aggregator, a login or `ctxcert certify`.")
def list_keys(state_dir: Path | None) -> None:
    """Print the public keys that records are signed with, as PEM."""
    from ctxcert.trust.signing import keys_pem
    from ctxcert_cli.connect import reader

    click.echo(keys_pem(reader.signing_keys(state_dir or nearest_source())), nl=False)


@click.command(name="rotate-key", epilog="Example: ctxcert certs rotate-key")
@click.option("--compromised", is_flag=True, help="Stop trusting the earlier keys, and sign every record again.")
@admin_options
def rotate_key(compromised: bool, state_dir: Path, as_json: bool) -> None:
    """Sign new records with a new key. The old key vouches for it, and older records stay verifiable."""
    from ctxcert.v1.admin_service_pb2 import RotateKeyRequest
    from ctxcert.v1.envelope_pb2 import SigningKey
    from ctxcert_cli.connect.admin_client import ask, printed_as_json, say

    made = ask(state_dir, "RotateKey", RotateKeyRequest(compromised=compromised), SigningKey)
    if not printed_as_json(made, as_json):
        after = "Replace every reader's own key file now, with `ctxcert certs keys`." if compromised else ""
        say(f"Records are now signed with the key {made.id}. {after or 'Readers need no change.'}")


COMMANDS = [export, verify, list_keys, rotate_key]
