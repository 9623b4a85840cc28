"""Finding what `certify` needs. Where something is missing or unclear, the error gives the next command."""

import contextlib
from collections.abc import Callable, Iterator

from ctxcert.errors import CannotMeasure, ConfigError, ExpectedError
from ctxcert.v1.policy_pb2 import Profile
from ctxcert_agent.backends.base import ModelNotChosen
from ctxcert_agent.target import Target
from ctxcert_aggregator.policy.profiles import is_agent
from ctxcert_cli.certify import find_contenox
from ctxcert_cli.certify.find_server import find_server, model_commands
from ctxcert_cli.certify.request import Options


def lacks_contenox(options: Options, target: Target) -> bool:
    """Return whether contenox is needed and was not found. The demo goes on without it."""
    if target.contenox or options.raw:
        return False
    return not options.demo or bool(options.chain or options.agent)


async def no_contenox(options: Options, profile: Profile, target: Target) -> CannotMeasure:
    """Return the error for a missing contenox. It also says what servers there are, so that one run shows both."""
    lines = ["contenox is not on PATH. A certificate needs it, because every request is measured through it."]
    lines += find_contenox.how_to_get()
    if _can_be_raw(options, profile):
        lines += find_contenox.how_to_go_without()
    if not options.demo:
        try:
            await find_server(target, say=lines.append)
        except ExpectedError as error:
            lines.append(f"Also, {error}")
    return CannotMeasure("\n".join(lines))


async def complete(options: Options, profile: Profile, target: Target, say: Callable[[str], None]) -> Target:
    """Return the target with the server to measure, once its contenox is known to suit that server."""
    target = await find_server(target, say)
    if target.contenox and target.backend:
        can_be_raw = _can_be_raw(options, profile)
        await find_contenox.check_choice(target.contenox, target.backend, can_be_raw=can_be_raw, say=say)
    return target


@contextlib.contextmanager
def offering_models() -> Iterator[None]:
    """Give a command for each of the server's models, if the model turns out to be unnamed or misnamed."""
    try:
        yield
    except ModelNotChosen as error:
        lines = [f"{error.problem}. To choose one, run:", *model_commands(error.models, {})]
        raise ConfigError("\n".join(lines)) from None


def _can_be_raw(options: Options, profile: Profile) -> bool:
    return not (options.chain or options.require_certified or is_agent(profile))
