"""Reading and writing files: tables, images and checkpoints."""

__all__: list[str] = []
