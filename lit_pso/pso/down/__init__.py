"""Down densities for tables, and the parts that a density of a table adds to them."""
