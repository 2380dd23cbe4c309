"""The models of a score, and those that are trained through one."""
