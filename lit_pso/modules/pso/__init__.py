"""The models that PSO trains. `plain.py` is the algorithm, and the tasks add their starts to it."""
