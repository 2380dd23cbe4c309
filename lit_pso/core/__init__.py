"""What every other package may use. It knows neither Lightning nor files."""

__all__: list[str] = []
