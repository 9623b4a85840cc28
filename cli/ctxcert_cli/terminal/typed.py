"""Keeping a command's options as they were typed, so that a message can repeat them."""

import click

_ARGUMENTS = "ctxcert.arguments"


class RememberingCommand(click.Command):
    """A command whose options `typed_options` can return."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[_ARGUMENTS] = list(args)
        return super().parse_args(ctx, args)


def typed_options(context: click.Context) -> list[tuple[str, str | bool]]:
    """Return each option with the text of its value, in the order of the command line. A flag's value is True."""
    values, _, parameters = context.command.make_parser(context).parse_args(list(context.meta[_ARGUMENTS]))
    typed: list[tuple[str, str | bool]] = []
    for parameter in dict.fromkeys(parameters):
        value = values[str(parameter.name)]
        if parameter.multiple:
            typed += [(parameter.opts[0], each) for each in value]
        else:
            typed.append((parameter.opts[0], value))
    return typed
