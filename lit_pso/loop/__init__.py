"""The fit in phases. `lit_pso.modules` exports its `PhasedModule`."""

__all__: list[str] = []
