"""Tables in files: reading them, choosing and encoding their columns, and writing results."""

__all__: list[str] = []
