"""Describes what ctxcert prints and serves, by running it on a release's recordings."""

import csv
import json
import urllib.error

from prometheus_client.parser import text_string_to_metric_families

from tests.released.recordings import RecordedFleet, restore_state
from tests.released.shell import Shell
from tests.support.command import WITH_QUALITY, wait_until, write_policy
from tests.support.scripted import Scripted

CELL = "node=gpu-1&id={cell}&profile=test"
FILTERS = "node=gpu-*&model=scripted&label=rack=r1&profile=test&page=1&per_page=10"
ROUTES = [
    "/",
    f"/?{FILTERS}",
    "/api/fleet",
    f"/api/fleet?{FILTERS}",
    f"/cell?{CELL}",
    f"/api/cell?{CELL}",
    "/certificate?number=4",
    "/api/certificate?number=4",
    "/api/certificate?number=99",
    "/export?number=4",
    *(f"/export?number=4&format={name}" for name in ("html", "md", "csv", "json")),
    "/metrics",
]
MODEL_CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "torch_dtype": "bfloat16",
}
# The facts of a host's devices differ from host to host. Only these are known on all.
HOST_FACTS = ("id", "device_kind")


def json_keys(value, path):
    """Lists the path of every key in a JSON value. The items of a list share the path `[]`."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from json_keys(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from json_keys(inner, f"{path}[]")
    yield path, _json_type(value)


def _json_type(value):
    names = {dict: "object", list: "list", str: "text", bool: "boolean", int: "number", float: "number"}
    return names.get(type(value), "null")


def describe_json(value, name):
    """Gives the types under each key. A whole record is described once, under `certs show`."""
    types = {}
    for path, kind in json_keys(value, ""):
        if name == "certs show" or ".certificate.record." not in path:
            types.setdefault(f"{name} {path or '.'}", set()).add(kind)
    return {path: " or ".join(sorted(kinds)) for path, kinds in types.items()}


def describe(release, folder, contenox):
    """Gives the sections `json`, `csv`, `routes` and `metrics`."""
    backend = Scripted()
    try:
        with RecordedFleet(release, folder) as fleet, Shell(**fleet.clock) as shell:
            fleet.start_aggregator()
            wait_until(fleet.dashboard_listens)
            routes, documents = _ask_dashboard(fleet)
            metrics = _describe_metrics(fleet.get("/metrics")[1])
            columns = next(csv.reader(fleet.get("/export?number=4&format=csv")[1].splitlines()))
            documents |= _ask_one_host(shell, release, folder, backend)
            documents |= _ask_fleet(shell, fleet, backend, contenox)
    finally:
        backend.die()

    keys = {}
    for name, document in documents.items():
        keys |= describe_json(document, name)
    positions = {name: f"column {position}" for position, name in enumerate(columns, 1)}
    return {"json": keys, "csv": positions, "routes": routes, "metrics": metrics}


def _ask_dashboard(fleet):
    [certificate] = fleet.valid()
    routes = {}
    documents = {}
    marks = json.loads(fleet.get("/api/fleet")[1])["counts"]
    for route in [*ROUTES, *(f"/?show={mark}" for mark in marks)]:
        try:
            media_type, text = fleet.get(route.format(cell=certificate.cell_id))
            routes[route] = f"200 {media_type}"
        except urllib.error.HTTPError as error:
            media_type = error.headers.get_content_type()
            text = error.read()
            routes[route] = f"{error.code} {media_type}"
        if media_type == "application/json" and FILTERS not in route:
            documents[route] = json.loads(text)
    return routes, documents


def _describe_metrics(text):
    found = {}
    for family in text_string_to_metric_families(text):
        labels = {label for sample in family.samples for label in sample.labels}
        found[family.name] = f"{family.type} {sorted(labels)}"
        for sample in family.samples:
            for label in sample.labels.keys() & {"state", "standing", "flag"}:
                found[f"{family.name} {label}={sample.labels[label]}"] = "label value"
    return found


def _ask_one_host(shell, release, folder, backend):
    state = ["--state-dir", restore_state(release / "certify" / "state", folder / "certify")]
    model = folder / "config.json"
    model.write_text(json.dumps(MODEL_CONFIG))
    route = ["--url", backend.url, "--raw", "--level", "quick", "--policy", write_policy(folder)]
    documents = {
        "pick": shell.json("pick", "--node", "laptop", *state),
        "report": json.loads(shell.output("report", "--format", "json", *state)),
        "fit": shell.json("fit", model, "--device", "RTX 4090"),
        "hardware": shell.json("hardware"),
        "certify": shell.json("certify", *route, *state),
    }

    # What is left out here depends on this host and on its speed.
    documents["certify"] = {key: type(value)() for key, value in documents["certify"].items()}
    [cpu] = [each for each in documents["hardware"]["devices"] if each["facts"]["device_kind"]["text"] == "cpu"]
    cpu["facts"] = {name: cpu["facts"][name] for name in HOST_FACTS}
    cpu["hardware_class"] = str(cpu["hardware_class"])
    documents["hardware"] |= {"devices": [cpu], "notes": type(documents["hardware"]["notes"])()}
    return documents


def _ask_fleet(shell, fleet, backend, contenox):
    documents = {}

    def ask(command, *arguments):
        result = shell.run(*command.split(), *arguments, "--state-dir", fleet.aggregator.state, "--json")
        assert result.stdout, result.stderr
        documents[command] = json.loads(result.stdout)

    agent = fleet.recorded_agent(backend.url, contenox)
    documents["doctor"] = json.loads(shell.run("doctor", *agent.where, "--json").stdout)
    documents["certs export"] = json.loads(shell.output("certs", "export", 4, "--state-dir", fleet.aggregator.state))

    policy = write_policy(fleet.folder, WITH_QUALITY | {"decode_ms_per_token": 3000})
    ask("compare", 1, 4)
    documents["compare of two cells"] = documents["compare"]
    ask("compare", 3, 4)
    ask("audit")
    ask("certs list", "--all")
    ask("certs show", 4)
    ask("nodes list", "--all")
    ask("recertify", "--all", "--dry-run")
    ask("token create")
    ask("token revoke", documents["token create"]["id"])
    ask("certs rotate-key")
    ask("policy check", policy)
    ask("nodes pause", "gpu-1")
    ask("nodes resume", "gpu-1")
    ask("certs revoke", 4, "--reason", "a fan has failed")
    ask("policy apply", policy)
    ask("nodes remove", "gpu-2")
    return documents
