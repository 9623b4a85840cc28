"""Prometheus metrics. No label holds a cell id, a record's number or an error's text, so a series lasts."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from ctxcert import __version__
from ctxcert.text.printable import printable
from ctxcert_aggregator.rules.capacity import Capacity
from ctxcert_aggregator.web.fleet import STANDINGS, Entry, FleetView, NodeView

Labels = tuple[str, ...]

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MOST_MODELS = 32  # on one node. Agents name their models, and must not be able to flood a Prometheus
_LONGEST_LABEL = 128
_OF_MODEL = ("node", "model", "profile")


class Gauge(NamedTuple):
    labels: Labels
    meaning: str
    # Two backends of a node may serve one model, and so share a series. This picks the worse of their values.
    worse: Callable[[float, float], float] = min


# By name, without the prefix `ctxcert_`.
METRICS = {
    "build_info": Gauge(("version",), "Always 1."),
    "ca_expiry_timestamp_seconds": Gauge((), "When the CA that the agents know the aggregator by ends."),
    "nodes": Gauge(("state",), "Agents, by whether they are connected, offline or paused."),
    "cells": Gauge(("profile", "standing"), "Cells, by what their latest record gives."),
    "jobs": Gauge(("state",), "Jobs that are running or queued."),
    "certified_context_tokens": Gauge(_OF_MODEL, "The certified context; 0 unless a valid record certifies one."),
    "provisional_context_tokens": Gauge(_OF_MODEL, "The provisional context; 0 unless a valid record gives one."),
    "fits_context_tokens": Gauge(_OF_MODEL, "The highest tier that fits in memory, by a valid record."),
    "certificate_expiry_timestamp_seconds": Gauge(
        _OF_MODEL, "When the latest record expires, unless stale or revoked."
    ),
    "certificate_downgraded": Gauge(
        _OF_MODEL, "1 while a valid record gives less than the measurement before it.", worse=max
    ),
    "certificate_stale": Gauge(
        _OF_MODEL, "1 from when a served cell's record went stale or was revoked, until it has a new one.", worse=max
    ),
    "spot_check_timestamp_seconds": Gauge(("node", "model"), "When a spot check last gave evidence."),
    "models_omitted": Gauge((), f"Models without series of their own, since their node has over {MOST_MODELS}."),
    "node_flag": Gauge(("node", "flag"), "1 while the node has this flag."),
    "agent_last_report_timestamp_seconds": Gauge(("node",), "When the agent last reported."),
    "agent_unacknowledged_samples": Gauge(("node",), "Samples waiting in the agent's spool, at its last report."),
    "max_runs_needed_ratio": Gauge((), "The share of max_runs that it takes to measure every cell once in 15 days."),
}


class _Values(Collector):
    """The values of one scrape."""

    def __init__(self) -> None:
        self._series: dict[str, dict[Labels, float]] = {name: {} for name in METRICS}

    def add(self, name: str, value: float, *labels: str) -> None:
        """Give a series its value. If it has one already, keep the worse."""
        series = self._series[name]
        if labels in series:
            value = METRICS[name].worse(value, series[labels])
        series[labels] = value

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for name, gauge in METRICS.items():
            family = GaugeMetricFamily(f"ctxcert_{name}", gauge.meaning, labels=gauge.labels)
            for labels, value in self._series[name].items():
                family.add_metric(labels, value)
            yield family


def exposition(fleet: FleetView, capacity: Capacity) -> bytes:
    """Return every metric in Prometheus's text format."""
    values = _Values()
    values.add("build_info", 1, __version__)
    values.add("max_runs_needed_ratio", capacity.runs_needed / capacity.max_runs)
    _add_counts(values, fleet)
    omitted = 0
    for node in fleet.nodes:
        _add_node(values, node)
        models = sorted({entry.model for entry in node.entries})
        exported = set(models[:MOST_MODELS])
        omitted += len(models) - len(exported)
        for entry in node.entries:
            if entry.model in exported:
                _add_entry(values, entry)
        for status in node.node.spot_checks:
            if status.model in exported and status.HasField("last_taken_at"):
                labels = (_label(node.name), _label(status.model))
                values.add("spot_check_timestamp_seconds", status.last_taken_at.seconds, *labels)
    values.add("models_omitted", omitted)
    return generate_latest(values)


def _add_counts(values: _Values, fleet: FleetView) -> None:
    entries = fleet.entries
    nodes = Counter(node.state for node in fleet.nodes)
    for state in ("connected", "offline", "paused"):
        values.add("nodes", nodes[state], state)
    cells = Counter((_label(entry.latency_tier), entry.standing) for entry in entries)
    for profile in map(_label, fleet.profiles):
        for standing in STANDINGS:
            values.add("cells", cells[profile, standing], profile, standing)
    jobs = Counter(entry.job_state for entry in entries)
    for state in ("running", "queued"):
        values.add("jobs", jobs[state], state)


def _add_node(values: _Values, view: NodeView) -> None:
    name = _label(view.name)
    if view.node.HasField("ca_expires_at"):
        values.add("ca_expiry_timestamp_seconds", view.node.ca_expires_at.seconds)
    for flag in view.node.flags:
        values.add("node_flag", 1, name, flag.code)
    if view.node.HasField("seen_at"):
        values.add("agent_last_report_timestamp_seconds", view.node.seen_at.seconds, name)
        values.add("agent_unacknowledged_samples", view.unacknowledged_samples, name)


def _add_entry(values: _Values, entry: Entry) -> None:
    labels = (_label(entry.node), _label(entry.model), _label(entry.latency_tier))
    values.add("certified_context_tokens", entry.certified_context, *labels)
    values.add("provisional_context_tokens", entry.provisional_context, *labels)
    values.add("certificate_downgraded", 1 if entry.downgraded_from else 0, *labels)
    values.add("certificate_stale", 1 if entry.is_stale else 0, *labels)
    if entry.fits_context:
        values.add("fits_context_tokens", entry.fits_context, *labels)
    if entry.expires_at and entry.standing not in ("stale", "revoked"):
        values.add("certificate_expiry_timestamp_seconds", int(entry.expires_at.timestamp()), *labels)


def _label(text: str) -> str:
    return printable(text[:_LONGEST_LABEL])
