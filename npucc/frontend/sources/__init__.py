"""The kinds of SOURCE. Each has a class, and a line in `registry`."""
