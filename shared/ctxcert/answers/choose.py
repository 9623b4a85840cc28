"""Choosing the answer that a reader asked for, and ranking models. The aggregator and the agents do both alike."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from ctxcert.answers.purpose import by_cell, nearest, purpose_of, users_asked, with_enough_users
from ctxcert.answers.query import matching, of_profile, unmet, wanted_facts, with_facts
from ctxcert.answers.states import about
from ctxcert.answers.unseen import why_in_doubt
from ctxcert.errors import ConfigError
from ctxcert.facts import FACTS, text_of, value_of
from ctxcert.scope import users_in_words
from ctxcert.v1.answer_pb2 import STATE_AMBIGUOUS, STATE_NEVER_MEASURED, Answer
from ctxcert.v1.cell_pb2 import Cell
from ctxcert.v1.certificate_service_pb2 import PickRequest, PickResponse, Query


def choose(answers: Sequence[Answer], query: Query) -> Answer:
    """Return the one answer that fits a query, or an answer that says why there is none.

    Of several current answers it never takes the best or the newest: we cannot know which the reader will run.
    """
    wanted = wanted_facts(query)
    if "model_digest" not in wanted and "model_name" not in wanted:
        raise ConfigError("name the model, by model_digest or model")
    found = matching(answers, query, wanted)
    present = [answer for answer in found if answer.current]
    current = nearest(present, query)
    if len(current) == 1:
        doubt = why_in_doubt(current[0], wanted)
        if doubt is None:
            return current[0]
        state = STATE_AMBIGUOUS
        reason = doubt
    elif current:
        state = STATE_AMBIGUOUS
        reason = _why_ambiguous(current)
    elif present:
        state = STATE_NEVER_MEASURED
        under_any_profile = [answer for answer in with_facts(answers, wanted) if answer.current]
        reason = _why_too_few_users(under_any_profile, query)
    elif past := nearest(found, query):
        return max(past, key=lambda answer: answer.sequence)
    else:
        state = STATE_NEVER_MEASURED
        reason = _why_absent(answers, query, wanted)
    return Answer(state=state, reason=reason, node=query.node, model=query.model, latency_tier=query.latency_tier)


def _why_ambiguous(found: Sequence[Answer]) -> str:
    """Return a sentence that lists what tells the answers apart."""
    values_by_name = {"latency_tier": {answer.latency_tier for answer in found}}
    for name in FACTS:
        values_by_name[name] = {_fact_as_text(answer, name) for answer in found}
    differences = []
    for name, values in values_by_name.items():
        if len(values) > 1:
            differences.append(f"{name} ({' or '.join(sorted(values))})")
    return f"{len(found)} answers fit. Say which you mean by one of: {'; '.join(differences)}."


def _why_too_few_users(under_any_profile: Sequence[Answer], query: Query) -> str:
    """Return a sentence that says how to get an answer for as many users as were asked about."""
    users = users_asked(query)
    if others := nearest(under_any_profile, query):
        return f"The profile {query.latency_tier} is for fewer than {users} users; ask for {_profile_names(others)}."
    most = max(purpose_of(answer).users for answer in under_any_profile)
    return (
        f"No profile here is for more than {users_in_words(most)}. Run `ctxcert certify --users {users}`, "
        f"or in a fleet add a profile with `users = {users}`."
    )


def _fact_as_text(answer: Answer, name: str) -> str:
    if name not in answer.facts:
        return "unknown"
    return str(value_of(answer.facts[name]))


def _why_absent(answers: Sequence[Answer], query: Query, wanted: Mapping[str, str]) -> str:
    """Return a sentence that says which part of the query no answer fits."""
    if not answers:
        return f"Nothing is known of any model on {query.node}."
    model: dict[str, str] = {name: wanted[name] for name in ("model_digest", "model_name") if name in wanted}
    same_model = [answer for answer in answers if answer.current and not unmet(answer.facts, model)]
    if not same_model:
        return f"{query.node} has reported no such model."
    if not of_profile(same_model, query):
        return f"There is no profile {query.latency_tier!r}; there is {_profile_names(same_model)}."
    fewest_differences = min((unmet(answer.facts, wanted) for answer in same_model), key=len)
    return f"{query.node} has this model only with other settings: {', '.join(fewest_differences)}."


def _profile_names(answers: Sequence[Answer]) -> str:
    return ", ".join(sorted({answer.latency_tier for answer in answers}))


def rank(answers: Sequence[Answer], request: PickRequest) -> PickResponse:
    """Group the current answers into those that serve the context, fit it or do neither, each best first.

    The answers may be of several nodes. Each cell is ranked by its nearest profile.
    """
    query = request.query
    current = [answer for answer in answers if answer.current]
    _check_profile_is_known(query, current)
    found = matching(current, query, wanted_facts(query))
    candidates = nearest(found, query)
    _check_one_profile(candidates)
    candidates += _lacking_users(found, current, query)
    needed = max(1, request.min_context)
    picked = PickResponse()
    for answer in sorted(candidates, key=_best_first):
        if answer.certified_context >= needed:
            picked.serving.append(answer)
        elif max(answer.fits_context, answer.provisional_context) >= needed:
            picked.fitting.append(answer)
        else:
            picked.others.append(answer)
    return picked


def _check_profile_is_known(query: Query, current: Sequence[Answer]) -> None:
    if current and not of_profile(current, query):
        raise ConfigError(f"there is no profile {query.latency_tier!r} here; there is {_profile_names(current)}")


def _check_one_profile(candidates: Sequence[Answer]) -> None:
    """Raise ConfigError if a node has several profiles for one purpose. Only the reader knows which it means."""
    groups = defaultdict(list)
    for answer in candidates:
        groups[answer.node, purpose_of(answer)].append(answer)
    for group in groups.values():
        if len({answer.latency_tier for answer in group}) > 1:
            raise ConfigError(f"name the profile, since each has budgets of its own: {_profile_names(group)}")


def _lacking_users(found: Sequence[Answer], current: Sequence[Answer], query: Query) -> list[Answer]:
    """Return an answer that says so for each cell that was found under no profile with enough users."""
    under_any_profile = by_cell(current)
    lacking = []
    for (node, cell_id), answers in by_cell(found).items():
        if with_enough_users(answers, query):
            continue
        reason = _why_too_few_users(under_any_profile[node, cell_id], query)
        cell = Cell(id=cell_id, facts=answers[0].facts)
        lacking.append(about(Answer(state=STATE_NEVER_MEASURED, reason=reason), node, cell, query.latency_tier))
    return lacking


def _best_first(answer: Answer) -> tuple[int, int, float, str, str, str]:
    """Return a sort key that puts the largest context first, and then the fastest warm turn."""
    turn_ms = answer.warm.turn_ms.p95 if answer.warm.turn_ms.count else math.inf
    backend = text_of(answer.facts, "backend") or ""
    return -answer.certified_context, -answer.provisional_context, turn_ms, answer.model, backend, answer.node
