"""Which server `certify` measures, and what to do when there is none or there are several."""

import contextlib
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ctxcert.errors import CannotMeasure, ConfigError
from ctxcert.v1.sample_pb2 import ERROR_KIND_UNREACHABLE
from ctxcert_agent.backends.registry import connect, detect
from ctxcert_agent.cells.discovery import search
from ctxcert_agent.failure import Failure
from ctxcert_agent.target import Target
from ctxcert_cli.certify.command_line import command_with, given_options

_MOST_MODELS = 10  # that get a command of their own
# How to start the servers that are installed. Each then listens at its usual address.
_START_COMMANDS = {
    "ollama": "ollama serve",
    "llama-server": "llama-server --model MODEL.gguf --ctx-size 32768",
    "vllm": "vllm serve MODEL",
}
# The other options are about the user's own server and its budgets.
_KEPT_FOR_THE_DEMO = {"--contenox", "--raw", "--state-dir", "--report", "--json"}


async def find_server(target: Target, say: Callable[[str], None]) -> Target:
    """Return the target with its address and, if that can be told, its kind. Raises unless there is one to measure.

    It never picks between two servers: a certification takes long, and a guess could spend that time on the wrong one.
    """
    if target.url:
        return await _named_server(target)
    found, misses = await search(target)
    if not found:
        raise CannotMeasure("\n".join(_none_found(misses)))
    if len(found) > 1:
        lines = ["several model servers are running, so choose one."]
        for server in found:
            lines += await _offer(server)
        raise ConfigError("\n".join(lines))
    [server] = found
    say(f"Found {server.backend} at {server.url}.")
    return server


def model_commands(models: Sequence[str], changes: Mapping[str, str]) -> list[str]:
    """Return the command that measures each of a server's models, with these further options."""
    lines = [f"  {command_with({**changes, '--model': model})}" for model in models[:_MOST_MODELS]]
    if len(models) > _MOST_MODELS:
        lines.append(f"It has {len(models) - _MOST_MODELS} more models, which --model also takes.")
    return lines


async def _named_server(target: Target) -> Target:
    """Raise CannotMeasure if nothing answers at the address. Any other trouble is left for the agent to report."""
    if target.backend:
        return target
    try:
        return replace(target, backend=await detect(target))
    except Failure as failure:
        if failure.kind != ERROR_KIND_UNREACHABLE:
            return target
        lines = [
            str(failure),
            "Start the server, or correct --url. To look for a server at the usual addresses, run:",
            f"  {command_with({}, without=['--url'])}",
        ]
        raise CannotMeasure("\n".join(lines)) from None


def _none_found(misses: Sequence[str]) -> list[str]:
    lines = ["no usable model server was found."]
    if misses:
        lines += ["These addresses were tried:", *(f"  {miss}" for miss in misses)]
    installed = [command for program, command in _START_COMMANDS.items() if shutil.which(program)]
    if installed:
        lines.append("Start a server in another terminal, and then try again. These are installed here:")
        lines += [f"  {command}" for command in installed]
    else:
        lines.append("Start a server, such as Ollama, llama-server or vLLM, and then try again.")
    return [
        *lines,
        "If your server has another address, put it in place of HOST:PORT:",
        f"  {command_with({'--url': 'http://HOST:PORT'})}",
        "To try ctxcert on a small model that it downloads and serves itself, run:",
        f"  {command_with({'--demo': True}, without=given_options() - _KEPT_FOR_THE_DEMO)}",
    ]


async def _offer(server: Target) -> list[str]:
    """Return the lines that name a server and give the commands that measure it."""
    name = f"{server.backend} at {server.url}"
    models = None if server.model else await _models_of(server)
    if models is None:
        return [f"For {name}, run:", f"  {command_with({'--url': server.url})}"]
    if not models:
        return [f"{name} has no model."]
    return [f"For {name}, run:", *model_commands(models, {"--url": server.url})]


async def _models_of(server: Target) -> list[str] | None:
    """Return a server's models, or None if it does not list them now."""
    with contextlib.suppress(Failure):
        async with connect(server) as backend:
            return await backend.models()
    return None
