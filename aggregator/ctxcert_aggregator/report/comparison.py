"""Two records side by side, or the reasons why their figures do not measure the same thing."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from markupsafe import Markup

from ctxcert.facts import FACTS, text_of
from ctxcert.text.units import format_ms, format_tokens
from ctxcert.v1.cell_pb2 import ResultClass
from ctxcert.v1.policy_pb2 import Level, Workload
from ctxcert.v1.record_pb2 import VERDICT_PASS, Record, TierResult, Verdict
from ctxcert_aggregator.report import charts, figures, svg, tables
from ctxcert_aggregator.report.figures import ABSENT, METRICS, TURNS, Figure, Metric, percentile, shown, words
from ctxcert_aggregator.report.tables import Row, Table
from ctxcert_aggregator.report.view import CERTIFIED, NOTHING, PROVISIONAL, RecordView

_TO = "\N{RIGHTWARDS ARROW}"
_WORKLOAD = list(Workload.DESCRIPTOR.fields_by_name)
_PROMPTS = {
    "context_digest": "the stable context is different code (context_digest)",
    "probe_digest": "the prompts are of different versions of ctxcert's workload (probe_digest)",
}


@dataclass(frozen=True)
class Difference:
    tier_tokens: int
    turns: str
    metric: Metric
    a: Figure | None
    b: Figure | None
    counts: tuple[int, int]

    @property
    def ratio(self) -> float | None:
        """B over A, when both medians are exact."""
        a, b = self.a, self.b
        return b.value / a.value if a and b and a.value and not (a.is_lower_bound or b.is_lower_bound) else None

    def __str__(self) -> str:
        change = "" if self.ratio is None else f" ({round(100 * (self.ratio - 1)):+d}%)"
        return f"{shown(self.a)} {_TO} {shown(self.b)}{change}"


@dataclass(frozen=True)
class Comparison:
    a: RecordView
    b: RecordView

    @property
    def sides(self) -> dict[str, RecordView]:
        return {"A": self.a, "B": self.b}

    @property
    def next_expiry(self) -> datetime | None:
        holding = [side for side in (self.a, self.b) if not side.has_ended]
        return min((side.record.expires_at.ToDatetime(UTC) for side in holding), default=None)

    def at(self, moment: datetime) -> "Comparison":
        """As it will read then. What was known of each record's status is no newer for that."""
        a, b = (side.once_expired() if replace(side, as_of=moment).has_ended else side for side in (self.a, self.b))
        return Comparison(a, b)

    @property
    def obstacles(self) -> list[str]:
        return list(_obstacles(self.a.record, self.b.record))

    @property
    def caveats(self) -> list[str]:
        """Times are still comparable, but the contexts were not earned in the same way."""
        a, b = self.a.record, self.b.record
        differs = {
            "budgets or quality limits": any(
                getattr(a.profile, name) != getattr(b.profile, name)
                for name in ("cold", "warm", "decode_ms_per_token", "quality")
            ),
            "ladders": a.profile.tiers != b.profile.tiers,
            f"levels ({words(Level, a.level)} and {words(Level, b.level)})": a.level != b.level,
            "versions of the judge": a.provenance.judge_version != b.provenance.judge_version,
        }
        found = [f"they have different {name}" for name, is_different in differs.items() if is_different]
        return found + [f"{name} was broken off" for name, side in self.sides.items() if side.record.interruption.kind]

    @property
    def verdict(self) -> str:
        if self.obstacles:
            return f"Not comparable: {'; '.join(self.obstacles)}."
        if self.caveats:
            return f"Times are comparable, but contexts are not: {'; '.join(self.caveats)}."
        relation = "more than" if self.b.claim > self.a.claim else "less than" if self.b.claim < self.a.claim else ""
        return f"B reached {relation or 'as much as'} A: {_claim(self.b)} against {_claim(self.a)}."

    @property
    def changed_facts(self) -> list[tuple[str, str, str]]:
        sides = [side.record.cell.facts for side in self.sides.values()]
        rows = []
        for name in dict.fromkeys([*FACTS, *sorted({*sides[0], *sides[1]})]):
            before, after = (tables.fact_text(name, each[name]) if name in each else "unknown" for each in sides)
            rows += [(name, before, after)] * (before != after)
        return rows

    @property
    def differences(self) -> list[Difference]:
        found = []
        for a, b in self._tiers():
            for turns in TURNS:
                for metric in METRICS:
                    one, other = metric.spread(a, turns), metric.spread(b, turns)
                    if one.count or other.count:
                        medians = percentile(one, "p50"), percentile(other, "p50")
                        found.append(Difference(a.tokens, turns, metric, *medians, (one.count, other.count)))
        return [] if self.obstacles else found

    def tables(self) -> list[Table]:
        facts = self.changed_facts
        changed = Table("Facts that differ", ("Fact", "A", "B"), facts, "" if facts else "No fact differs.")
        if self.obstacles:
            return [changed]
        by_tier = [
            (format_tokens(a.tokens), *map(_outcome, (a, b)), *(figures.score(each.quality.total) for each in (a, b)))
            for a, b in self._tiers()
        ]
        note = f"Medians, A {_TO} B, where both were measured. With few turns, a small change is noise."
        headings = ("Tier", "Turns", ">Counts", ">First output", ">Per token", ">Turn")
        return [
            changed,
            Table("Context", ("Context", ">A", ">B"), list(self._contexts())),
            Table("Tiers", ("Tier", "A", "B", ">Probes A", ">Probes B"), by_tier),
            Table("Times", headings, list(self._times()), note),
        ]

    def chart(self, metric: Metric, turns: str) -> Markup:
        pairs = self._tiers()
        series = [
            svg.Series(
                style, [charts.point(f"{name} at {format_tokens(t.tokens)}", metric.spread(t, turns)) for t in own]
            )
            for style, name, own in zip(("first", "second"), self.sides, zip(*pairs, strict=True), strict=True)
        ]
        budget, *other = {metric.budget_ms(side.record.profile, turns) for side in self.sides.values()}
        limit = None if other else (budget, f"budget {format_ms(budget)}")
        columns = [svg.Column(format_tokens(a.tokens)) for a, _ in pairs]
        description = f"{turns.capitalize()} {metric.title} by tier, for A and B. The table of times has the figures."
        return svg.curves(svg.Curves(description, columns, series, format_ms, limit))

    def _tiers(self) -> list[tuple[TierResult, TierResult]]:
        a, b = ({tier.tokens: tier for tier in side.record.tiers} for side in self.sides.values())
        return [(a.get(n, TierResult(tokens=n)), b.get(n, TierResult(tokens=n))) for n in sorted(a.keys() | b.keys())]

    def _times(self) -> Iterator[Row]:
        for (tokens, turns), group in itertools.groupby(self.differences, lambda each: (each.tier_tokens, each.turns)):
            row = list(group)
            if all(counts := [max(each.counts[side] for each in row) for side in (0, 1)]):
                cells = {each.metric: str(each) for each in row}
                yield format_tokens(tokens), turns, "{}, {}".format(*counts), *(cells.get(m, ABSENT) for m in METRICS)

    def _contexts(self) -> Iterator[Row]:
        records = self.a.record, self.b.record
        yield "Fits", *map(figures.fits, records)
        yield "Cold", *(figures.context(each.cold_context) for each in records)
        yield "Warm", *(figures.context(each.warm_context) for each in records)
        yield "Reached", _claim(self.a), _claim(self.b)


def _obstacles(a: Record, b: Record) -> Iterator[str]:
    if a.result_class != b.result_class:
        one, other = (words(ResultClass, each.result_class) for each in (a, b))
        yield f"the result classes differ ({one} in A, {other} in B)"
    sides = [(name, *(getattr(each.profile.workload, name) for each in (a, b))) for name in _WORKLOAD]
    if differing := [f"{name} is {in_a} in A and {in_b} in B" for name, in_a, in_b in sides if in_a != in_b]:
        yield f"the workloads differ ({', '.join(differing)})"
    if a.concurrency != b.concurrency:
        yield f"the concurrency differs ({a.concurrency} in A, {b.concurrency} in B)"
    yield from (why for name, why in _PROMPTS.items() if text_of(a.cell.facts, name) != text_of(b.cell.facts, name))


def _claim(side: RecordView) -> str:
    if not side.claim:
        return NOTHING
    was_provisional = side.has_ended and not side.record.certified_context
    standing = side.standing if side.standing in (CERTIFIED, PROVISIONAL) or side.has_ended else "status not checked"
    return f"{format_tokens(side.claim)} ({'provisional, ' * was_provisional}{standing})"


def _outcome(tier: TierResult) -> str:
    passed = [climb for climb in ("cold", "warm") if getattr(tier, climb).verdict == VERDICT_PASS]
    if not tier.verdict:
        return "not in the ladder"
    if len(passed) == 1 and not tier.failed_gates:
        return f"only {passed[0]} passed"
    return words(Verdict, tier.verdict) + f": {', '.join(tier.failed_gates)}" * bool(tier.failed_gates)
