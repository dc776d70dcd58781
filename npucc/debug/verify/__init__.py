"""Compares a simulated artifact with its source model, and finds where they part."""
