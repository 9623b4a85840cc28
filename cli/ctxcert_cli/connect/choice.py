"""Asking which models serve a context, and believing only what is signed."""

import os
from fnmatch import fnmatchcase
from pathlib import Path
from socket import gethostname

from ctxcert.answers.choose import rank
from ctxcert.errors import ConfigError
from ctxcert.reader.client import Choice, choice_of
from ctxcert.trust import signing
from ctxcert.v1.certificate_service_pb2 import PickRequest, PickResponse, Query
from ctxcert_cli.connect.reader import Reader, open_reader
from ctxcert_cli.connect.state_dirs import Kind, StateDir, default_reader_dir, resolve


def is_pattern(node: str) -> bool:
    """Return whether this is a shell pattern. No node has these characters in its name."""
    return any(character in node for character in "*?[")


def choose_source(
    socket: Path | None, state_dir: Path | None, node: str, *, whole_fleet: bool = False
) -> tuple[StateDir, str]:
    """Return whom to ask, and about which node. An agent knows its own, so the node is then empty.

    With `whole_fleet`, an aggregator is asked about every node unless one is named.
    """
    if socket and state_dir:
        raise ConfigError("--socket and --state-dir conflict")
    if socket and not os.path.lexists(socket):
        raise ConfigError(f"there is no socket {socket}", "is the agent running?")
    source = resolve(socket or state_dir or default_reader_dir(with_agents=not node))
    if node or Kind.AGENT in source.kinds:
        return source, node
    if whole_fleet and Kind.LOCAL_STORE not in source.kinds:
        return source, "*"
    return source, gethostname()  # also for `certify`'s store, since several hosts may share a home directory


def ask(source: StateDir, request: PickRequest, keys: Path | None, max_age_s: float | None = None) -> Choice:
    """Ask for the models, and check each signature against the key file, or else the source's own keys.

    The request's node may be a pattern.
    """
    pattern = request.query.node
    with open_reader(source) as reader:
        if is_pattern(pattern):
            request = _for_any_node(request)
            response = _pick_across(reader, request, pattern)
        else:
            response = reader.pick(request)
        trusted = signing.load_keys(keys) if keys else signing.public_keys(reader.signing_keys())
    return choice_of(response, request, trusted, {}, max_age_s)


def _for_any_node(request: PickRequest) -> PickRequest:
    copy = PickRequest()
    copy.CopyFrom(request)
    copy.query.ClearField("node")
    return copy


def _pick_across(reader: Reader, request: PickRequest, pattern: str) -> PickResponse:
    """Rank the answers of the nodes that match. They are read in pages, since a fleet's would not fit in one reply.

    Those of every profile and number of users are read, so that the ranking can say what there is instead.
    """
    listed = reader.answers(Query(model=request.query.model, backend=request.query.backend))
    return rank([answer for answer in listed if fnmatchcase(answer.node, pattern)], request)
