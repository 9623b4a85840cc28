"""The options and help of `ctxcert fit`."""

from pathlib import Path
from typing import Any

import click

from ctxcert_cli.parsing.lazy import run_action
from ctxcert_cli.parsing.options import catalogue_option

_KV_PRECISIONS = ["f32", "f16", "bf16", "fp8", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]


def _list_devices(context: click.Context, _: click.Parameter, is_wanted: bool) -> None:
    """List the devices and exit, as --help does, so that no MODEL is needed. The options that it reads are eager."""
    if is_wanted and not context.resilient_parsing:
        options = {name: context.params[name] for name in ("catalogue", "as_json")}
        run_action("ctxcert_cli.actions.devices:list_devices", options)
        context.exit()


@click.command()
@click.argument("model", type=click.Path(path_type=Path))
@click.option(
    "--device",
    "devices",
    metavar="NAME",
    multiple=True,
    help="A device such as 'RTX 4090', 'M4 Max 128GB' or cpu. Repeat it to compare several devices.",
)
@click.option(
    "--list-devices",
    is_flag=True,
    expose_value=False,
    callback=_list_devices,
    help="List the names that --device takes, and exit.",
)
@click.option("--count", type=click.IntRange(1, 1024), metavar="N", help="Split the layers over N such devices.")
@click.option(
    "--users",
    type=click.IntRange(1, 1024),
    default=1,
    show_default=True,
    metavar="N",
    help="Allow for N users at once, each with a KV cache of their own.",
)
@click.option(
    "--kv-precision",
    type=click.Choice(_KV_PRECISIONS, case_sensitive=False),
    default="f16",
    show_default=True,
    help="How the KV cache is stored.",
)
@click.option(
    "--tiers", metavar="TIERS", default="4k,8k,16k,32k,64k,128k", show_default=True, help="The context sizes to check."
)
@catalogue_option
@click.option("--json", "as_json", is_flag=True, is_eager=True, help="Print only JSON.")
def fit(**options: Any) -> None:
    """Estimate the memory that MODEL needs at each context size, and its best possible decode speed.

    MODEL is a GGUF file, a Hugging Face folder or a config.json. Only headers are read. The device is this
    host's unless one is named. This is an estimate and certifies nothing.

    \b
    Examples:
      ctxcert fit llama-3.1-8b-q4_k_m.gguf --device "RTX 4090" --kv-precision q8_0
      ctxcert fit llama-3.1-8b-q4_k_m.gguf --device 4090 --device 5090 --users 4
    """
    run_action("ctxcert_cli.actions.fit:fit", options)
