"""Prometheus metrics. No label holds a cell id, a record's number or an error's text, so a series lasts."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from ctxcert import __version__
from ctxcert_aggregator.report.text import printable
from ctxcert_aggregator.web.fleet import STANDINGS, Entry, Fleet

Labels = tuple[str, ...]

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MOST_MODELS = 32  # on one node. Agents name their models, and must not be able to flood a Prometheus
_LONGEST_LABEL = 128
_OF_MODEL = ("node", "model", "profile")

# By name, after `ctxcert_`: the labels and the meaning.
METRICS: dict[str, tuple[Labels, str]] = {
    "build_info": (("version",), "Always 1."),
    "nodes": (("state",), "Agents, by whether they are connected, offline or paused."),
    "cells": (("profile", "standing"), "Cells, by what their latest record gives."),
    "jobs": (("state",), "Jobs that are running or queued."),
    "certified_context_tokens": (_OF_MODEL, "The certified context; 0 unless a valid record certifies one."),
    "provisional_context_tokens": (_OF_MODEL, "The provisional context; 0 unless a valid record gives one."),
    "fits_context_tokens": (_OF_MODEL, "The highest tier that fits in memory, by a valid record."),
    "certificate_expiry_timestamp_seconds": (_OF_MODEL, "When the latest record expires, unless stale or revoked."),
    "certificate_downgraded": (_OF_MODEL, "1 while a valid record gives less than the measurement before it."),
    "models_omitted": ((), f"Models without series of their own, since their node has over {MOST_MODELS}."),
    "node_flag": (("node", "flag"), "1 while the node has this flag."),
    "agent_last_report_timestamp_seconds": (("node",), "When the agent last reported."),
    "agent_unacknowledged_samples": (("node",), "Samples waiting in the agent's spool, at its last report."),
}


@dataclass(eq=False)
class _Gauges(Collector):
    values: Mapping[str, Mapping[Labels, float]]

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for name, (labels, meaning) in METRICS.items():
            family = GaugeMetricFamily(f"ctxcert_{name}", meaning, labels=labels)
            for own, value in self.values[name].items():
                family.add_metric(own, value)
            yield family


def exposition(fleet: Fleet) -> bytes:
    values = defaultdict[str, dict[Labels, float]](dict)
    values["build_info"][__version__,] = 1
    states, entries = Counter(host.state for host in fleet.hosts), fleet.entries
    values["nodes"] = {(state,): states[state] for state in ("connected", "offline", "paused")}
    cells = Counter((_label(entry.latency_tier), entry.standing) for entry in entries)
    values["cells"] = {(name, each): cells[name, each] for name in map(_label, fleet.profiles) for each in STANDINGS}
    values["jobs"] = {(state,): sum(entry.work == state for entry in entries) for state in ("running", "queued")}
    values["models_omitted"][()] = 0
    for host in fleet.hosts:
        node = _label(host.node.name)
        values["node_flag"].update({(node, flag.code): 1 for flag in host.node.flags})
        if host.node.HasField("seen_at"):
            values["agent_last_report_timestamp_seconds"][node,] = host.node.seen_at.seconds
            values["agent_unacknowledged_samples"][node,] = host.unacknowledged_samples
        models = sorted({entry.model for entry in host.entries})
        values["models_omitted"][()] += len(models[MOST_MODELS:])
        for entry in (entry for entry in host.entries if entry.model in models[:MOST_MODELS]):
            labels = (node, _label(entry.model), _label(entry.latency_tier))
            for name, value in _of_entry(entry):
                # Two backends of a node may serve one model. The series then tells of the worse.
                worse = max if name == "certificate_downgraded" else min
                values[name][labels] = worse(value, values[name].get(labels, value))
    return generate_latest(_Gauges(values))


def _of_entry(entry: Entry) -> Iterator[tuple[str, float]]:
    yield "certified_context_tokens", entry.certified_context
    yield "provisional_context_tokens", entry.provisional_context
    yield "certificate_downgraded", bool(entry.downgraded_from)
    if entry.fits_context:
        yield "fits_context_tokens", entry.fits_context
    if entry.expires_at and entry.standing not in ("stale", "revoked"):
        yield "certificate_expiry_timestamp_seconds", int(entry.expires_at.timestamp())


def _label(text: str) -> str:
    return printable(text[:_LONGEST_LABEL])
