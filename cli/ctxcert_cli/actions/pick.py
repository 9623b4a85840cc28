"""`ctxcert pick`."""

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import click

from ctxcert.answers.states import voided
from ctxcert.errors import ConfigError
from ctxcert.facts import text_of
from ctxcert.reader.advice import Advice, Expected
from ctxcert.reader.client import Choice
from ctxcert.scope import scope_sentence, users_in_words
from ctxcert.text.units import format_fits, format_ms, format_tokens
from ctxcert.v1.answer_pb2 import STATE_EXPIRED, STATE_OUTDATED, STATE_UNTRUSTED, Answer
from ctxcert.v1.certificate_service_pb2 import PickRequest, PickResponse, Query
from ctxcert_cli.connect.choice import ask, choose_source, is_pattern
from ctxcert_cli.connect.state_dirs import Kind
from ctxcert_cli.terminal.printing import print_json, print_table, say

# The values of `Advice.state` that the client's own checks can give, whatever the server said.
_REJECTED_STATES = {"untrusted": STATE_UNTRUSTED, "expired": STATE_EXPIRED, "outdated": STATE_OUTDATED}
_SERVING_HEADINGS = ("model", "backend", "certified", "warm", "cold", "expires")
_OTHER_HEADINGS = ("model", "backend", "fits", "certified", "state", "why")


def pick(
    needed: int | None,
    profile: str,
    users: int,
    model: str,
    backend: str,
    node: str,
    max_age_s: float | None,
    settings: bool,
    socket: Path | None,
    state_dir: Path | None,
    keys: Path | None,
    as_json: bool,
) -> None:
    if settings and as_json:
        raise ConfigError("--settings and --json conflict")
    if max_age_s == 0:
        raise ConfigError("--max-age must be above 0")
    is_this_host = not node
    source, node = choose_source(socket, state_dir, node, whole_fleet=not settings)
    if max_age_s and Kind.LOCAL_STORE in source.kinds:
        raise ConfigError("--max-age needs a fleet: nothing watches the records of `ctxcert certify`", "leave it out")
    query = Query(node=node, model=model, backend=backend, latency_tier=profile, users=users)
    request = PickRequest(query=query, min_context=needed or 0)
    choice = ask(source, request, keys, max_age_s)
    if as_json:
        print_json(_verified_response(choice))
    elif settings:
        _print_settings(choice, request, is_this_host=is_this_host)
    else:
        _print_choice(choice, request)
    if Kind.LOCAL_STORE in source.kinds:
        click.echo("These are from `ctxcert certify`. Nothing watches them, so run it again after a change.", err=True)
    sys.exit(0 if choice.serving else 1)


def _verified_response(choice: Choice) -> PickResponse:
    return PickResponse(
        serving=map(_verified_answer, choice.serving),
        fitting=map(_verified_answer, choice.fitting),
        others=map(_verified_answer, choice.others),
    )


def _verified_answer(advice: Advice) -> Answer:
    """Return the server's answer as the client's checks left it, so that every figure is a signed one."""
    from ctxcert_aggregator.admin.signed_answers import from_signed_record  # it loads part of the judge

    answer = advice.answer
    assert answer is not None  # every entry of a choice comes from one
    if advice.record:
        answer = from_signed_record(advice.record, answer)
    elif advice.state in _REJECTED_STATES:
        answer = voided(answer, _REJECTED_STATES[advice.state], advice.reason)
    answer.certified_context = advice.tokens
    return answer


def _print_settings(choice: Choice, request: PickRequest, *, is_this_host: bool) -> None:
    from ctxcert_cli.settings import files  # these load every backend, which only this needs
    from ctxcert_cli.terminal.window_settings import settings_for  # likewise

    record = choice.serving[0].record if choice.serving else None
    if record:
        limits = files.limits_at(files.usual_home(), record) if is_this_host else None
        if is_pattern(request.query.node):
            say(f"# For the node {record.node}.")
        click.echo(settings_for(record, limits))
    else:
        click.echo(f"No model is certified{_question(request)}; without --settings, this says why.", err=True)


def _print_choice(choice: Choice, request: PickRequest) -> None:
    node = request.query.node
    answers = [advice.answer for advice in (*choice.serving, *choice.fitting, *choice.others) if advice.answer]
    if not answers:
        say(f"No such model is known{_on(node)}.")
        return
    across = is_pattern(node)
    asked = f"{_question(request)}{_on(node if across else answers[0].node)}"
    profiles = sorted({answer.latency_tier for answer in answers if answer.latency_tier})
    if profiles:
        asked += f" ({', '.join(profiles)})"
    is_mixed = across or len(profiles) > 1
    if choice.serving:
        say(f"Certified{asked}. Times are p95 of first output / turn, with the window full:")
        _print_group(_SERVING_HEADINGS, _serving_row, choice.serving, with_place=is_mixed)
        _print_scopes(choice.serving, across=across)
        _print_age(choice.serving)
    else:
        say(f"No model is certified{asked}.")
    for title, group in (("Fits, but is not certified for that:", choice.fitting), ("Others:", choice.others)):
        if group:
            click.echo(f"\n{title}")
            _print_group(_OTHER_HEADINGS, _other_row, group, with_place=is_mixed)


def _print_group(
    headings: Sequence[str], row_of: Callable[[Advice], Sequence[str]], group: Sequence[Advice], *, with_place: bool
) -> None:
    """Print one table. With `with_place`, each row begins with its node and its profile."""
    if with_place:
        print_table(("node", "profile", *headings), [(*_place(advice), *row_of(advice)) for advice in group])
    else:
        print_table(headings, map(row_of, group))


def _place(advice: Advice) -> tuple[str, str]:
    """Return the node and the profile, from the signed record where there is one."""
    source = advice.record or advice.answer
    assert source is not None  # every entry of a choice has an answer
    return source.node, source.latency_tier


def _print_scopes(serving: Sequence[Advice], *, across: bool) -> None:
    """Print the scope of the certified models. Where they differ in it, each line names its models."""
    models_by_scope = defaultdict(list)
    for advice in serving:
        assert advice.scope is not None  # every certified advice has one
        name = f"{advice.model} on {_backend(advice)}"
        if across:
            node, _ = _place(advice)
            name += f" at {node}"
        models_by_scope[scope_sentence(advice.scope)].append(name)
    for sentence, models in models_by_scope.items():
        say(sentence if len(models_by_scope) == 1 else f"{', '.join(models)}. {sentence}")


def _print_age(serving: Sequence[Advice]) -> None:
    """Print the age of the oldest statement, if every certified model has one."""
    ages_s = [advice.age_s for advice in serving if advice.age_s is not None]
    if len(ages_s) == len(serving):
        say(f"The aggregator stated {max(ages_s):.0f} s ago that this is current.")


def _question(request: PickRequest) -> str:
    """Return what was asked for, in words that follow "certified"."""
    parts = []
    if request.min_context:
        parts.append(f"at least {format_tokens(request.min_context)}")
    if request.query.users > 1:
        parts.append(users_in_words(request.query.users))
    return f" for {' and '.join(parts)}" if parts else ""


def _on(node: str) -> str:
    if node == "*":
        return " in the fleet"
    if is_pattern(node):
        return f" on the nodes that match {node}"
    return f" on {node}" if node else ""


def _serving_row(advice: Advice) -> tuple[str, ...]:
    return (
        advice.model,
        _backend(advice),
        format_tokens(advice.tokens),
        _times(advice.warm),
        _times(advice.cold),
        f"{advice.record.expires_at.ToDatetime():%Y-%m-%d}" if advice.record else "",
    )


def _other_row(advice: Advice) -> tuple[str, ...]:
    answer = advice.answer
    fits = ""
    if answer and answer.fits_context and advice.state != "untrusted":
        fits = format_fits(answer.fits_context, answer.fits_is_limit)
    return (
        advice.model,
        _backend(advice),
        fits,
        format_tokens(advice.tokens) if advice.tokens else "",
        advice.state,
        advice.reason,
    )


def _backend(advice: Advice) -> str:
    if advice.answer is None:
        return ""
    return text_of(advice.answer.facts, "backend") or ""


def _times(expected: Expected | None) -> str:
    if expected is None:
        return "- / -"
    return f"{_time(expected.first_output_ms)} / {_time(expected.turn_ms)}"


def _time(ms: float | None) -> str:
    return "-" if ms is None else format_ms(ms)
