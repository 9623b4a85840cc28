"""Filling the dashboard's templates. Its style sheet is the reports', with rules of its own after it."""

from importlib import resources
from urllib.parse import urlencode

from markupsafe import Markup

from ctxcert.answers.lifecycle import claim_of
from ctxcert.scope import users_in_words
from ctxcert.v1.certificate_pb2 import Status
from ctxcert.v1.policy_pb2 import Level
from ctxcert_aggregator.report import html
from ctxcert_aggregator.web import changes, selection
from ctxcert_aggregator.web.fleet import Entry

_PACKAGE = "ctxcert_aggregator.web"
_STYLE = html.STYLE + (resources.files(_PACKAGE) / "templates" / "dashboard.css").read_text("utf-8")
CONTENT_POLICY = html.content_policy(_STYLE)


def _cell_query(entry: Entry) -> str:
    return "?" + urlencode({"node": entry.node, "id": entry.cell_id, "profile": entry.latency_tier})


_FOR_EVERY_PAGE = {
    "style": Markup(_STYLE),
    "policy": CONTENT_POLICY,
    "cell_query": _cell_query,
    "claim_of": claim_of,
    "users_in_words": users_in_words,
    "changes": changes,
    "choices": selection,
    "levels": Level,
    "statuses": Status,
}


def render(template: str, **values: object) -> str:
    return html.environment(_PACKAGE).get_template(template).render(_FOR_EVERY_PAGE | values)
