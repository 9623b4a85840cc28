"""What each command does. A module here is imported only when its command runs.

A function's parameters are its command's options, by name. Subcommands that need different libraries have separate
modules, so that none waits for the imports of another.
"""
