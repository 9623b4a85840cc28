"""`ctxcert completion`. It needs only click, so it has no action."""

import click
from click.shell_completion import get_completion_class


@click.command(
    epilog="""\b
Examples:
  ctxcert completion bash > ~/.local/share/bash-completion/completions/ctxcert
  ctxcert completion zsh > ~/.zfunc/_ctxcert
  ctxcert completion fish > ~/.config/fish/completions/ctxcert.fish"""
)
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes commands and options in a shell.

    Bash must be 4.4 or later. For zsh, put the script in a folder that is in $fpath.
    """
    completer_class = get_completion_class(shell)
    assert completer_class is not None
    root = context.find_root().command
    completer = completer_class(root, ctx_args={}, prog_name="ctxcert", complete_var="_CTXCERT_COMPLETE")
    click.echo(completer.source())
