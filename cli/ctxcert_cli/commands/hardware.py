"""`ctxcert hardware`: this host's devices, and who vouches for each fact."""

from pathlib import Path

import click

from ctxcert_aggregator.report.text import printable

catalogue_option = click.option(
    "--catalogue",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="A TOML file of devices that extends or overrides the built-in catalogue.",
)

_LABELS = {
    "memory_bytes": "memory",
    "memory_type": "memory type",
    "memory_bus_bits": "bus width",
    "memory_bandwidth_gb_s": "bandwidth",
    "interconnect": "interconnect",
    "driver_version": "driver",
    "runtime_version": "runtime",
}


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@catalogue_option
def hardware(as_json: bool, catalogue: Path | None) -> None:
    """Show this host's accelerators and processor, with the source of each fact.

    A record names only the devices that its backend uses; this lists them all. It needs no root.

    \b
    Example:
      ctxcert hardware --json
    """
    import json

    from ctxcert.facts import text_of
    from ctxcert.messages import to_json
    from ctxcert.text.units import format_bytes
    from ctxcert.v1.cell_pb2 import Cell
    from ctxcert.v1.fact_pb2 import FactSource
    from ctxcert_agent.hardware.inventory import describe_host
    from ctxcert_aggregator.judge.record.hardware_class import hardware_class

    report = describe_host(catalogue_file=catalogue)
    classes = [hardware_class(Cell(facts=device.facts)) for device in report.devices]
    if as_json:
        devices = [
            json.loads(to_json(device)) | {"hardware_class": label}
            for device, label in zip(report.devices, classes, strict=True)
        ]
        click.echo(json.dumps({"devices": devices, "notes": report.notes}, indent=2, sort_keys=True))
        return

    for device, label in zip(report.devices, classes, strict=True):
        facts = device.facts
        name = text_of(facts, "accelerator_model") or "unknown device"
        click.echo(click.style(printable(name), bold=True) + printable(f"  [{text_of(facts, 'id')}]"))
        for key, title in _LABELS.items():
            if key not in facts:
                click.echo(f"  {title:<13} unknown")
                continue
            fact = facts[key]
            shown = {
                "memory_bytes": format_bytes(fact.number),
                "memory_bus_bits": f"{fact.number:.0f} bits",
                "memory_bandwidth_gb_s": f"{fact.number:g} GB/s",
            }.get(key, printable(fact.text))
            source = FactSource.Name(fact.source).removeprefix("FACT_SOURCE_").lower()
            click.echo(f"  {title:<13} {shown:<36} {source}")
        if label:
            click.echo(f"  {'class':<13} {label}")
        click.echo()
    for note in report.notes:
        click.echo(printable(note))
