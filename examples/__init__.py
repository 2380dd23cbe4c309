"""Short programs in plain Lightning, each watched by `KernelAlignment()`."""
