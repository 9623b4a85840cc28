"""The options and help of each command, one command or group to a module.

Help and shell completion import these modules, so they load no heavy library. Each command names the function in
`ctxcert_cli.actions` that does its work.
"""
