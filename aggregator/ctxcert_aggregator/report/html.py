"""The templates' environment. Every value is escaped, and a page may load nothing at all."""

import base64
import functools
import hashlib
from importlib import resources

import jinja2
from markupsafe import Markup

from ctxcert import __version__
from ctxcert.text.times import format_moment
from ctxcert.text.units import format_tokens
from ctxcert.v1 import record_pb2
from ctxcert_aggregator.report import charts, figures, svg, tables
from ctxcert_aggregator.report.text import printable

_TEMPLATES = resources.files("ctxcert_aggregator.report") / "templates"
_STYLE = (_TEMPLATES / "style.css").read_text("utf-8")
_SCRIPT = (_TEMPLATES / "expiry.js").read_text("utf-8")


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


CONTENT_POLICY = (
    f"default-src 'none'; style-src {_digest(_STYLE)}; script-src {_digest(_SCRIPT)}; img-src data:; "
    "base-uri 'none'; form-action 'self'"
)


def _as_text(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@functools.cache
def environment(*packages: str) -> jinja2.Environment:
    """With the templates of these packages too."""
    made = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(name) for name in (*packages, "ctxcert_aggregator.report")]),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    made.filters.update(moment=format_moment, tokens=format_tokens)
    made.globals.update(charts=charts, figures=figures, tables=tables, marks=svg.MARKS, pb=record_pb2)
    made.globals.update(style=Markup(_STYLE), script=Markup(_SCRIPT), policy=CONTENT_POLICY, version=__version__)
    return made
