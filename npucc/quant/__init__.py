"""Calibration, and the choice of encodings for activations and constants."""
