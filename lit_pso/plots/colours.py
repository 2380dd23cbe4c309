"""The two colours of the figures, which colour-blind readers can tell apart."""

BLUE, ORANGE = "#1f78b4", "#d95f02"
