"""Functions from tensors to a matplotlib Figure. None of them uses pyplot."""

__all__: list[str] = []
