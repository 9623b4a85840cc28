"""`ctxcert completion`."""

import click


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
    """Print the script that completes commands and options in a shell."""
    from click.shell_completion import get_completion_class

    script = get_completion_class(shell)
    assert script is not None
    click.echo(script(context.find_root().command, {}, "ctxcert", "_CTXCERT_COMPLETE").source())
