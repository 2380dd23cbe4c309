"""The error that the command line reports without a traceback."""

__all__ = ["UserError"]


class UserError(ValueError):
    """A problem that the user can mend. Its message names the cause and the remedy."""
