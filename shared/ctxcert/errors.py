"""The errors that a user is expected to meet. They are shown as a message, never as a traceback."""


class ExpectedError(Exception):
    exit_status = 3


class ConfigError(ExpectedError):
    """An option, a file or a value is wrong; nothing was measured."""

    exit_status = 2


class CannotMeasure(ExpectedError):
    """The request is sound, but the machine or its programs did not allow a measurement."""
