"""Learn functions from samples, and watch the model kernel meanwhile."""
