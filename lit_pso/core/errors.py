"""The error that the command line reports without a traceback."""

LOST_PEER = (
    "Another process of this run has ended, so this one stops too. To resume a fit, pass its "
    "checkpoints/last.ckpt as --ckpt_path."
)


class UserError(ValueError):
    """A problem that the user can mend. Its message names the cause and the remedy."""


def require_positive(**settings: float | None) -> None:
    """Refuse, by name, the first setting that is given and is not above zero."""
    for name, value in settings.items():
        if value is not None and not value > 0:
            raise UserError(f"{name} is {value}, but must be above zero.")
