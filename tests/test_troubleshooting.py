"""The troubleshooting page has every code and reason that a user can see, and quotes only messages that exist."""

import ast
import functools
import importlib
import re
from pathlib import Path

from ctxcert.v1.answer_pb2 import State
from ctxcert.v1.certificate_pb2 import Status
from ctxcert_aggregator.judge.gates.table import GATES
from ctxcert_aggregator.judge.record.obstacle import _ENDINGS
from ctxcert_aggregator.rules.jobs import ATTENDED, CAUSES
from ctxcert_aggregator.web.fleet import _WHY_BY_STANDING

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs/troubleshooting.md").read_text()
SOURCES = {
    ".".join(path.relative_to(ROOT / folder).with_suffix("").parts): path.read_text()
    for folder in ("shared", "agent", "aggregator", "cli")
    for path in (ROOT / folder).rglob("*.py")
}
# The functions that take the reason why a record ended, and the position of that argument.
REASON_ARGUMENTS = {"Reason": 0, "stale": 1, "end_all_work": 3}


def section(heading):
    return PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]


def rows(text):
    """Return the words and messages that a reader can look up: the code in the first column of each table."""
    first_cells = re.findall(r"^\| (.*?) \|", text, re.M)
    return {name for cell in first_cells for name in re.findall(r"`([^`]+)`", cell)}


@functools.cache
def nodes_of(module):
    return list(ast.walk(ast.parse(SOURCES[module])))


def calls_of(function):
    """Yield each call of a function or class in the product, with the name of its module."""
    for module, source in SOURCES.items():
        if f"{function}(" not in source:
            continue
        for node in nodes_of(module):
            if isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] == function:
                yield module, node


def texts_in(node, module):
    """Yield each text that an expression can give, with `{}` for values. A name gives what its module assigns to it."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in node.values)
    elif isinstance(node, ast.IfExp):
        yield from texts_in(node.body, module)
        yield from texts_in(node.orelse, module)
    elif isinstance(node, ast.BoolOp):
        for value in node.values:
            yield from texts_in(value, module)
    elif isinstance(node, ast.Name):
        for other in nodes_of(module):
            if isinstance(other, ast.Assign) and ast.unparse(other.targets[0]) == node.id:
                yield from texts_in(other.value, module)


def codes_of(message):
    """Yield the code of each message of this class that the product makes."""
    for module, call in calls_of(message):
        [code] = [keyword.value for keyword in call.keywords if keyword.arg == "code"]
        if isinstance(code, ast.Constant):
            yield code.value
        elif code.id.isupper():
            yield getattr(importlib.import_module(module), code.id)
        else:  # the module yields pairs of a code and a sentence
            yield from re.findall(r'yield "(\w+)",', SOURCES[module])


def labels(enum):
    return {name.split("_", 1)[1].lower() for name, number in enum.items() if number}


def without_a_row(messages, text):
    """Return the messages that contain no row's words. A text of nothing but values has no words to look up."""
    phrases = [phrase for phrase in rows(text) if " " in phrase]
    worded = [message for message in messages if re.search("[a-z]", message)]
    return [message for message in worded if not any(phrase in message for phrase in phrases)]


def test_every_gate_has_a_row():
    text = section("Gates")

    assert {name for name in rows(text) if " " not in name} == {gate.name for gate in GATES}
    assert without_a_row(_ENDINGS.values(), text) == []


def test_every_reservation_has_a_row():
    assert rows(section("Reservations")) == set(codes_of("Reservation"))


def test_every_flag_has_a_row():
    assert rows(section("Node flags")) == set(codes_of("Flag"))


def test_every_state_of_an_answer_has_a_row():
    assert rows(section("States of an answer")) == labels(State)


def test_every_reason_why_a_record_ends_has_a_row():
    text = section("Why a record ended")
    reasons = set()
    for function, position in REASON_ARGUMENTS.items():
        for module, call in calls_of(function):
            reasons.update(texts_in(call.args[position], module))

    assert {"its profile was dropped", "the node was removed", "the agent no longer sees this cell"} < reasons
    assert without_a_row(reasons, text + section("Jobs")) == []  # an outage is a reason too, but only makes jobs wait
    assert labels(Status) <= set(re.findall(r"`(\w+)`", text))


def test_every_state_of_a_job_has_a_row():
    text = section("Jobs")
    module = "ctxcert_aggregator.rules.queue"
    waits = set()
    for node in nodes_of(module):
        is_noted = isinstance(node, ast.Assign) and ast.unparse(node.targets[0]).startswith("result.waiting[")
        if is_noted or isinstance(node, ast.Return):
            waits.update(texts_in(node.value, module))

    assert {"it is about to start", "the node is paused"} < waits
    assert without_a_row(waits, text) == []
    assert {*CAUSES, *_WHY_BY_STANDING.values()} - {ATTENDED} <= rows(text)  # an attended job is never listed


def test_the_quoted_messages_are_in_the_code():
    code = "\n".join(SOURCES.values())

    assert [phrase for phrase in rows(PAGE) if " " in phrase and phrase not in code] == []
