"""`ctxcert fit`: what memory size and bandwidth allow a model, without running it."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ctxcert.errors import CannotMeasure, ConfigError
from ctxcert.text.units import format_bytes, format_tokens, parse_tokens
from ctxcert_aggregator.report.text import printable
from ctxcert_cli.commands.hardware import catalogue_option

if TYPE_CHECKING:
    from ctxcert.v1.cell_pb2 import Cell
    from ctxcert_agent.hardware.inventory import HostReport

_CAVEAT = (
    "Fitting is not certification: these are upper limits, and say nothing of prefill time or answers. "
    "Run `ctxcert certify` to measure."
)
_KV_PRECISIONS = ["f32", "f16", "bf16", "fp8", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]


@click.command()
@click.argument("model", type=click.Path(path_type=Path))
@click.option("--device", metavar="NAME", help="A catalogue device, such as 'RTX 4090' or 'M4 Max 128GB'; or cpu.")
@click.option("--count", type=click.IntRange(1, 1024), metavar="N", help="Split the layers over N such devices.")
@click.option(
    "--kv-precision",
    type=click.Choice(_KV_PRECISIONS, case_sensitive=False),
    default="f16",
    show_default=True,
    help="How the KV cache is stored.",
)
@click.option("--tiers", default="4k,8k,16k,32k,64k,128k", show_default=True, help="The windows to check.")
@catalogue_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def fit(
    model: Path,
    device: str | None,
    count: int | None,
    kv_precision: str,
    tiers: str,
    catalogue: Path | None,
    as_json: bool,
) -> None:
    """Estimate by tier the memory that MODEL needs and its best possible decode speed.

    MODEL is a GGUF file, a Hugging Face folder or a config.json. Only headers are read. The device is this
    host's unless one is named. Fitting is not certification.

    \b
    Example:
      ctxcert fit llama-3.1-8b-q4_k_m.gguf --device "RTX 4090" --kv-precision q8_0
    """
    import json

    from ctxcert.facts import known
    from ctxcert.messages import to_json
    from ctxcert.v1.cell_pb2 import Cell
    from ctxcert.v1.fact_pb2 import FACT_SOURCE_OPERATOR
    from ctxcert_agent.model.files import read_model

    ladder = _parse_tiers(tiers)
    weights = read_model(model)
    hardware = _hardware(device, catalogue)
    chosen = known(FACT_SOURCE_OPERATOR, kv_precision=kv_precision, accelerator_count=count)
    cell = Cell(facts=hardware.facts | weights.facts | chosen, shape=weights.shape)
    if count and count > 1 and cell.facts["device_kind"].text == "cpu":
        raise ConfigError("--count is for accelerators; name one with --device")
    rows = [_row(cell, tokens) for tokens in ladder]
    notes = [*hardware.notes, *_notes(cell, has_weights=bool(weights.files)), _CAVEAT]
    if as_json:
        facts = json.loads(to_json(cell))["facts"]
        click.echo(json.dumps({"facts": facts, "tiers": rows, "notes": notes}, indent=2, sort_keys=True))
    else:
        click.echo("\n".join(map(printable, [*_heading(cell), "", *_table(rows), "", *notes])))


def _parse_tiers(text: str) -> list[int]:
    try:
        ladder = sorted({parse_tokens(part) for part in text.split(",")})
    except ValueError as error:
        raise ConfigError(f"--tiers: {error}") from None
    if ladder[0] < 1 or ladder[-1] >= 2**32:
        raise ConfigError(f"--tiers: each must be from 1 to {2**32 - 1} tokens, not {text!r}")
    return ladder


def _hardware(name: str | None, catalogue_file: Path | None) -> HostReport:
    from ctxcert_agent.hardware import catalogue, inventory

    if name is not None and name.lower() != "cpu":
        return inventory.report([catalogue.load(catalogue_file).named(name)], [])
    host = inventory.describe_host(catalogue_file=catalogue_file)
    if name:
        return inventory.report([dict(host.devices[-1].facts)], [])
    if not host.facts:
        raise CannotMeasure(" ".join([*host.notes, "Meanwhile, name a device with --device."]))
    return host


def _row(cell: Cell, tokens: int) -> dict[str, Any]:
    from ctxcert.facts import number_of
    from ctxcert_aggregator.judge import physics

    need, bound = physics.memory_need(cell, tokens), physics.decode_bound(cell, tokens)
    elements = physics.kv_element_bytes(cell.facts["kv_precision"].text)
    cache = physics.kv_bytes(cell.shape, tokens, elements) if elements else None
    return {
        "tokens": tokens,
        "kv_bytes": None if cache is None else round(cache),
        "required_bytes": need and round(need.required_bytes),
        "available_bytes": need and round(need.available_bytes),
        "fits": need and need.fits,
        "best_tokens_per_second": bound and round(1000 / bound.ms_per_token, 2),
        "over_trained": tokens > (number_of(cell.facts, "trained_tokens") or tokens),
    }


def _heading(cell: Cell) -> list[str]:
    from ctxcert.facts import number_of, text_of

    facts = cell.facts
    count, size = number_of(facts, "accelerator_count") or 1, number_of(facts, "memory_bytes")
    rate, weights = number_of(facts, "memory_bandwidth_gb_s"), cell.shape.weights_bytes
    model = [
        " ".join(filter(None, [text_of(facts, "model_family"), text_of(facts, "quantization")])),
        f"{format_bytes(weights)} of weights" if weights else "weights of unknown size",
        f"{text_of(facts, 'kv_precision')} KV cache",
    ]
    device = [
        (f"{count:.0f} x " if count > 1 else "") + (text_of(facts, "accelerator_model") or "unknown device"),
        format_bytes(size) + (" each" if count > 1 else "") if size else "memory unknown",
        f"{rate:g} GB/s" if rate else "bandwidth unknown",
    ]
    return [f"Model   {', '.join(model)}", f"Device  {', '.join(device)}"]


def _table(rows: list[dict[str, Any]]) -> list[str]:
    line = "{:>6}  {:>10}  {:>13}  {:<7}  {:>13}  {}".format
    lines = [line("Tier", "KV cache", "Memory needed", "Fits", "Best decode", "")]
    for row in rows:
        speed = row["best_tokens_per_second"]
        lines.append(
            line(
                format_tokens(row["tokens"]),
                *(format_bytes(row[key]) if row[key] else "unknown" for key in ("kv_bytes", "required_bytes")),
                {True: "yes", False: "no", None: "unknown"}[row["fits"]],
                "unknown" if speed is None else f"{speed:.1f} tok/s",
                "longer than the model was trained for" if row["over_trained"] else "",
            )
        )
    return [text.rstrip() for text in lines]


def _notes(cell: Cell, *, has_weights: bool) -> list[str]:
    from ctxcert.facts import text_of
    from ctxcert.v1.fact_pb2 import FACT_SOURCE_MEASURED

    notes = []
    if not has_weights:
        outcome = "is estimated from its dimensions" if cell.shape.weights_bytes else "is unknown"
        notes.append(f"No weights were found beside the config, so their size {outcome}.")
    if not cell.shape.known_architecture:
        notes.append("ctxcert does not know this model's cache layout, so the KV figures are a guess.")
    rate = cell.facts.get("memory_bandwidth_gb_s")
    if rate and rate.source == FACT_SOURCE_MEASURED:
        notes.append("The bandwidth is a short measurement, not a rating, so an engine may beat these speeds.")
    if "unified" in (text_of(cell.facts, "memory_type") or ""):
        notes.append("This memory is shared with the system, which lets the GPU have only part of it.")
    return notes
