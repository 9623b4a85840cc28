"""The tables of a comparison, for the terminal and the HTML."""

import itertools
from collections.abc import Callable

from ctxcert.text.units import format_tokens
from ctxcert.v1.record_pb2 import VERDICT_FAIL, VERDICT_PASS, TierResult
from ctxcert_aggregator.report import figures
from ctxcert_aggregator.report.comparison import Comparison, changed_facts
from ctxcert_aggregator.report.figures import ABSENT, CLIMBS, METRICS, TIMED_TURNS
from ctxcert_aggregator.report.marks import BETTER, WORSE, Change
from ctxcert_aggregator.report.pair import Pair, reached
from ctxcert_aggregator.report.readings import CONTEXT, MEMORY, OVERALL, QUALITY, REACHED, TIME, Key, readings_of
from ctxcert_aggregator.report.table import Row, Stressed, Table, Welcome, figure_columns, text_columns

_ARROW = "\N{RIGHTWARDS ARROW}"
_MEMORY_NOTE = (
    "Held is what the backend had after the tier's first cold turn. Needed is weights, KV cache and overhead."
)
_QUALITY_NOTE = (
    "Right answers, out of those asked. A mark rests on the tiers and kinds of probe that both records have."
)


def tables(comparison: Comparison) -> list[Table]:
    """Return the facts that differ, and the figures of the records that are comparable."""
    if not comparison.comparable_pairs:
        return [_facts(comparison)]
    return [
        _facts(comparison),
        _contexts(comparison),
        _tiers(comparison),
        _by_tier(comparison, MEMORY, _MEMORY_NOTE, if_empty="No record tells its memory."),
        _by_tier(comparison, QUALITY, _QUALITY_NOTE, if_empty="No record has a score."),
        _times(comparison),
        _overall(comparison),
    ]


def change_text(key: Key, change: Change) -> str:
    """Return a change such as "841 ms → 1.85 s (+120%)"."""
    if key.group == OVERALL:
        return _percent(key, change).strip(" ()")
    return f"{change.a.text} {_ARROW} {change.b.text}{_percent(key, change)}"


def _percent(key: Key, change: Change) -> str:
    if key.group in (CONTEXT, QUALITY) or change.ratio is None:
        return ""
    return f" ({round(100 * (change.ratio - 1)):+d}%)"


def _marked(text: str, change: Change) -> str:
    marked = f"{text}, {change.mark}"
    if change.mark == WORSE:
        return Stressed(marked)
    if change.mark == BETTER:
        return Welcome(marked)
    return marked


def _facts(comparison: Comparison) -> Table:
    rows = [(fact.name, *fact.texts) for fact in changed_facts(list(comparison.sides.values()))]
    note = "" if rows else "No fact differs."
    return Table("Facts that differ", text_columns("Fact", *comparison.sides), rows, note)


def _cells_by_key(comparison: Comparison, group: str) -> dict[Key, list[str]]:
    """Return a cell for each comparable record, for every figure of a group that any of them has."""
    views = comparison.comparable_sides
    readings = {name: readings_of(view) for name, view in views.items()}
    changes = {pair.name: pair.changes for pair in comparison.comparable_pairs}

    def cell(name: str, key: Key) -> str:
        if key not in readings[name]:
            return ABSENT
        reading = readings[name][key]
        text = reached(views[name]) if key.figure == REACHED else reading.text
        if group == TIME:
            text = f"{text} [{reading.count}]"
        if change := changes.get(name, {}).get(key):
            return _marked(text + _percent(key, change), change)
        return text

    keys = dict.fromkeys(key for each in readings.values() for key in each if key.group == group)
    return {key: [cell(name, key) for name in views] for key in sorted(keys, key=_ORDERS[group])}


# Sorting is stable, so figures that tie stay in the order in which a record gives them.
_ORDERS: dict[str, Callable[[Key], tuple[int | str, ...]]] = {
    CONTEXT: lambda key: (),
    TIME: lambda key: (key.tier_tokens or 0, list(TIMED_TURNS).index(key.turns or "")),
    MEMORY: lambda key: (key.tier_tokens or 0, key.figure),
    QUALITY: lambda key: (key.figure, key.tier_tokens is None, key.tier_tokens or 0, key.turns or ""),
}


def _contexts(comparison: Comparison) -> Table:
    rows = [(key.figure.capitalize(), *cells) for key, cells in _cells_by_key(comparison, CONTEXT).items()]
    return Table("Context", text_columns("Context", *comparison.comparable_sides), rows)


def _by_tier(comparison: Comparison, group: str, note: str, *, if_empty: str) -> Table:
    rows = [(key.place, key.title, *cells) for key, cells in _cells_by_key(comparison, group).items()]
    title = "Times" if group == TIME else group.capitalize()
    return Table(title, text_columns("Tier", title, *comparison.comparable_sides), rows, note if rows else if_empty)


def _tiers(comparison: Comparison) -> Table:
    rows = [(format_tokens(tokens), *map(_outcome, results)) for tokens, results in comparison.tiers.items()]
    return Table("Tiers", text_columns("Tier", *comparison.comparable_sides), rows)


def _times(comparison: Comparison) -> Table:
    """Return a column for each record. Two records leave room for a kind of turn's three times in one row."""
    pairs = comparison.comparable_pairs
    if len(pairs) > 1:
        note = "Medians, with the number of turns in brackets, and the change from A."
        return _by_tier(comparison, TIME, note, if_empty="No record has a timed turn.")
    [pair] = pairs
    rows = [row for place in itertools.product(comparison.tiers, TIMED_TURNS) if (row := _times_row(pair, *place))]
    columns = (
        text_columns("Tier", "Turns") + figure_columns("Counts") + text_columns("First output", "Per token", "Turn")
    )
    return Table("Times", columns, rows, f"Medians, A {_ARROW} {pair.name}, where both were measured.")


def _times_row(pair: Pair, tokens: int, turns: str) -> Row | None:
    keys = [Key(TIME, metric.field, tokens, turns) for metric in METRICS]
    changes = {key: pair.changes[key] for key in keys if key in pair.changes}
    if not changes:
        return None
    count_a = max(change.a.times.count for change in changes.values())
    count_b = max(change.b.times.count for change in changes.values())
    texts = {key: _marked(change_text(key, change), change) for key, change in changes.items()}
    return (format_tokens(tokens), turns, f"{count_a}, {count_b}", *(texts.get(key, ABSENT) for key in keys))


def _overall(comparison: Comparison) -> Table:
    pairs = comparison.comparable_pairs

    def cell(key: Key, change: Change | None) -> str:
        if change is None:
            return ABSENT
        return _marked(f"{change_text(key, change)} (noise up to {change.noise:.0%})", change)

    keys = dict.fromkeys(key for pair in pairs for key in pair.changes if key.group == OVERALL)
    rows = [(key.title.capitalize(), *(cell(key, pair.changes.get(key)) for pair in pairs)) for key in keys]
    note = "The median change from A, over all tiers." if rows else "Too few times are shared to sum them up."
    return Table("Overall", text_columns("Overall", *(pair.name for pair in pairs)), rows, note)


def _outcome(tier: TierResult) -> str:
    if not tier.verdict:
        return "not in the ladder"
    verdict = figures.verdict_with_gates(tier.verdict, list(tier.failed_gates))
    if tier.verdict in (VERDICT_PASS, VERDICT_FAIL):
        return verdict
    # The warm turns go on above a tier at which the cold ones stopped. That must not read as better than a failure.
    unfinished = [climb for climb in CLIMBS if figures.latency_of(tier, climb).verdict != VERDICT_PASS]
    verdict = figures.coded_verdict(tier.gates) or verdict
    if len(unfinished) == 1:
        return f"not passed ({unfinished[0]} turns {verdict})"
    return verdict
