"""The Gaussian processes, on tables and on images."""
