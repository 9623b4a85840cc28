"""The settings of a backend's local process, in a form that may be published."""

import re

from ctxcert.facts import digest
from ctxcert_agent.processes.local import LocalProcess

# Where it listens and what it logs change neither speed nor answers; the model is named by its digest.
_IRRELEVANT = re.compile(
    r"host|port|listen|origins|data-root|models-dir|backend-dir|keep-alive|no-cloud|debug|m|model|models|a|alias|v|lv|verbos.*|log-.*|ssl-.*|(no-)?(web)?ui"
)
_SECRET = re.compile(r"key|secret|password|auth|(^|-)token$|^hft$")
_PLAIN = re.compile(r"[\w.,:=+-]{0,32}")


def settings_of(process: LocalProcess, *prefixes: str) -> str:
    """Every option, and every variable with one of the prefixes, that could change speed or answers.

    Listing what to leave out keeps the id honest when a release adds an option. Paths and long values
    appear as digests, and secrets not at all.
    """
    settings: dict[str, list[str]] = {}
    values: list[str] = []
    for word in process.argv[1:]:
        if re.match(r"--?[a-zA-Z]", word):
            name, equals, value = word.partition("=")
            values = settings.setdefault(name, [])
            values += [value] if equals else []
        else:
            values.append(word)
    for name, value in (process.environment or {}).items():
        if name.startswith(prefixes):
            settings[name] = [value]
    words = []
    for name, values in sorted(settings.items()):
        bare = re.sub("^(" + "|".join(prefixes) + ")", "", name).lstrip("-").lower().replace("_", "-")
        if not _SECRET.search(bare) and not _IRRELEVANT.fullmatch(bare):
            words.append(" ".join([name, *(v if _PLAIN.fullmatch(v) else digest(v)[:19] for v in values)]))
    return "; ".join(words) or "defaults"


def kv_precision(keys: str | None, values: str | None) -> str | None:
    if not keys or not values:
        return None
    return keys if keys == values else f"{keys}/{values}"
