"""Reads a model's answer in its task's terms, and says how far two answers agree."""
