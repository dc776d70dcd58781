"""The graph interpreter, and the float and integer kernels that it runs."""
