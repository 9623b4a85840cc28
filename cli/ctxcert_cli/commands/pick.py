"""`ctxcert pick`."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ctxcert.errors import ConfigError
from ctxcert.system.state import ADMIN_SOCKET, AGENT_SOCKET, RUN_DIR
from ctxcert.text.units import format_ms, format_tokens
from ctxcert_cli.commands.options import TOKENS, default_state_dir
from ctxcert_cli.connect.paths import login_dir, state_of

if TYPE_CHECKING:
    from ctxcert import Advice, Choice, Expected


def nearest_source(*, agents: bool = True) -> Path:
    marks = [RUN_DIR / AGENT_SOCKET, state_of("agent") / AGENT_SOCKET] * agents
    marks += [state_of("aggregator") / ADMIN_SOCKET, login_dir() / "identity.pem", default_state_dir() / "ctxcert.db"]
    if found := next((mark for mark in marks if os.path.lexists(mark)), None):
        return found.parent
    raise ConfigError(
        "there is no agent, aggregator or login here, and nothing has been certified; "
        "run `ctxcert certify`, or pass --state-dir"
    )


@click.command(
    epilog="""\b
Examples:
  ctxcert pick --context 32k --profile interactive
  ctxcert pick --context 32k --settings

Exit status: 0 a model serves the context, 1 none does, 2 wrong usage, 3 nobody answered."""
)
@click.option("--context", "needed", type=TOKENS, help="The context that is needed. [default: any]")
@click.option("--profile", default="", metavar="NAME", help="The latency tier. Needed where there are several.")
@click.option("--model", default="", metavar="NAME", help="Only this model.")
@click.option("--backend", default="", metavar="KIND", help="Only on this kind of backend.")
@click.option("--node", default="", metavar="NAME", help="Ask the aggregator about this node. [default: this host]")
@click.option("--settings", is_flag=True, help="Print the settings that open the best model's certified window.")
@click.option("--socket", type=click.Path(dir_okay=False, readable=False, path_type=Path), help="An agent's socket.")
@click.option(
    "--state-dir",
    type=click.Path(file_okay=False, readable=False, path_type=Path),
    help="That of an agent, an aggregator, a login or `ctxcert certify`. [default: the first of these that is here]",
)
@click.option(
    "--keys",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Trust only these signing keys. [default: those of whoever answers]",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, and nothing else.")
def pick(
    needed: int | None,
    profile: str,
    model: str,
    backend: str,
    node: str,
    settings: bool,
    socket: Path | None,
    state_dir: Path | None,
    keys: Path | None,
    as_json: bool,
) -> None:
    """List the models that are certified for a context here, best first."""
    from ctxcert.reader.client import choice_of
    from ctxcert.trust import signing
    from ctxcert.v1.certificate_service_pb2 import PickRequest, Query
    from ctxcert_cli.connect import reader

    if (socket and state_dir) or (settings and as_json):
        raise ConfigError(f"{'--socket and --state-dir' if socket and state_dir else '--settings and --json'} conflict")
    if socket and not os.path.lexists(socket):
        raise ConfigError(f"there is no socket {socket}; is the agent running?")
    place = socket or state_dir or nearest_source(agents=not node)
    query = Query(node=node, model=model, backend=backend, latency_tier=profile)
    request = PickRequest(query=query, min_context=needed or 0)
    picked = reader.pick(place, request)
    trusted = signing.load_keys(keys) if keys else signing.public_keys(reader.signing_keys(place))
    choice = choice_of(picked, request, trusted, {})
    if as_json:
        _print_json(choice)
    elif settings and choice.serving and (record := choice.serving[0].record):
        from ctxcert_cli.terminal.window_settings import settings_for

        click.echo(settings_for(record))
    elif settings:
        click.echo(f"No model is certified{_wanted(needed)}; without --settings, this says why.", err=True)
    else:
        _print_choice(choice, needed, request.query.node)
    if reader.is_own_store(place):
        click.echo("These are from `ctxcert certify`. Nothing watches them, so run it again after a change.", err=True)
    sys.exit(0 if choice.serving else 1)


def _wanted(needed: int | None) -> str:
    return f" for at least {format_tokens(needed)}" if needed else ""


def _print_json(choice: "Choice") -> None:
    from ctxcert.answers.choose import voided
    from ctxcert.messages import to_json
    from ctxcert.v1.answer_pb2 import State
    from ctxcert.v1.certificate_pb2 import STATUS_VALID
    from ctxcert.v1.certificate_service_pb2 import PickResponse
    from ctxcert_aggregator.rules.answers import StoredRecord, answer_of

    checked = PickResponse()
    for group in ("serving", "fitting", "others"):
        for each in getattr(choice, group):
            answer = each.answer
            if each.record:  # so that every figure is a signed one
                answer = answer_of(StoredRecord(each.record, answer.envelope, STATUS_VALID, "", False), current=True)
                answer.endorsements.extend(each.answer.endorsements)
            elif each.state in ("untrusted", "expired"):
                answer = voided(answer, State.Value(f"STATE_{each.state.upper()}"), each.reason)
            answer.certified_context = each.tokens
            getattr(checked, group).append(answer)
    click.echo(to_json(checked))


def _print_choice(choice: "Choice", needed: int | None, node: str) -> None:
    from ctxcert_cli.connect.admin_client import print_table, say

    everything = [*choice.serving, *choice.fitting, *choice.others]
    first = everything[0].answer if everything else None
    if first is None:
        say(f"No such model is known{f' on {node}' * bool(node)}.")
        return
    where = f"{_wanted(needed)} on {first.node} ({first.latency_tier})"
    if choice.serving:
        say(f"Certified{where}. Times are p95 of first output / turn, with the window full:")
    headings = ("model", "backend", "certified", "warm", "cold", "expires")
    print_table(headings, map(_serving_row, choice.serving), f"No model is certified{where}.")
    for title, group in (("Fits, but is not certified for that:", choice.fitting), ("Others:", choice.others)):
        if group:
            click.echo(f"\n{title}")
            print_table(("model", "backend", "fits", "certified", "state", "why"), map(_other_row, group), "")


def _backend(advice: "Advice") -> str:
    from ctxcert.facts import text_of

    return (advice.answer and text_of(advice.answer.facts, "backend")) or ""


def _serving_row(advice: "Advice") -> tuple[str, ...]:
    def times(expected: "Expected | None") -> str:
        figures = (expected.first_output_ms, expected.turn_ms) if expected else (None, None)
        return " / ".join("-" if ms is None else format_ms(ms) for ms in figures)

    expires = f"{advice.record.expires_at.ToDatetime():%Y-%m-%d}" if advice.record else ""
    return advice.model, _backend(advice), format_tokens(advice.tokens), times(advice.warm), times(advice.cold), expires


def _other_row(advice: "Advice") -> tuple[str, ...]:
    fits = advice.answer.fits_context if advice.answer and advice.state != "untrusted" else 0
    figures = (format_tokens(tokens) if tokens else "" for tokens in (fits, advice.tokens))
    return advice.model, _backend(advice), *figures, advice.state, advice.reason
