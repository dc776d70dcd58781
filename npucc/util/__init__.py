"""Plumbing that knows nothing of compiling: progress, units, text files and plugins."""
