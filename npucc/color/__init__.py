"""Coloring: which device runs each node, and in what order. Plain data, and no torch."""
