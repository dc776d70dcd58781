"""The one path from users' data to a model's inputs, for calibration, `run` and `verify`."""
