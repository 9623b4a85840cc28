"""The errors that a user is expected to meet. They are shown as a message, never as a traceback."""


class ExpectedError(Exception):
    """An error for the user. Its text is the problem and then the fix, if any; each can also be read alone."""

    exit_status = 3

    def __init__(self, problem: str, fix: str = "") -> None:
        super().__init__(f"{problem}; {fix}" if fix else problem)
        self.problem = problem
        self.fix = fix


class ConfigError(ExpectedError):
    """An option, a file or a value is wrong; nothing was measured."""

    exit_status = 2


class CannotMeasure(ExpectedError):
    """The request is sound, but the machine or its programs did not allow a measurement."""
