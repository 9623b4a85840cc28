"""The templates' environment. Every value is escaped, and a page may load nothing at all."""

import base64
import functools
import hashlib
from importlib import resources

import jinja2
from markupsafe import Markup

from ctxcert import __version__
from ctxcert.text.printable import printable
from ctxcert.text.times import format_moment
from ctxcert.text.units import format_tokens
from ctxcert_aggregator.report import charts, comparison_tables, figures, line_chart, origin, regressions, tables, waits
from ctxcert_aggregator.report.table import Stressed, Welcome

_TEMPLATES = resources.files("ctxcert_aggregator.report") / "templates"
STYLE = (_TEMPLATES / "style.css").read_text("utf-8")
_SCRIPT = (_TEMPLATES / "expiry.js").read_text("utf-8")


def _digest(source: str) -> str:
    """Return the name by which a content security policy allows an inline style or script."""
    digest = hashlib.sha256(source.encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"


def content_policy(style: str) -> str:
    """Return the policy of a page that has this style sheet."""
    return (
        f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(_SCRIPT)}; img-src data:; "
        "base-uri 'none'; form-action 'self'"
    )


CONTENT_POLICY = content_policy(STYLE)


def _as_text(value: object) -> object:
    """Return a template's value without control characters. Markup was made here, and is left alone."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return printable(value)
    return value


@functools.cache
def environment(*packages: str) -> jinja2.Environment:
    """Return the environment with the report's templates, and with those of any other packages that are named."""
    loaders = [jinja2.PackageLoader(name) for name in (*packages, "ctxcert_aggregator.report")]
    templates = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.filters.update(moment=format_moment, tokens=format_tokens)
    templates.tests.update(stressed=lambda value: isinstance(value, Stressed))
    templates.tests.update(welcome=lambda value: isinstance(value, Welcome))
    templates.globals.update(
        charts=charts,
        comparison_tables=comparison_tables,
        figures=figures,
        origin=origin,
        regressions=regressions,
        tables=tables,
        waits=waits,
        marks=line_chart.MARKS,
        series_marks=line_chart.SERIES_MARKS,
        style=Markup(STYLE),
        script=Markup(_SCRIPT),
        policy=CONTENT_POLICY,
        version=__version__,
    )
    return templates
