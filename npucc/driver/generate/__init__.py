"""The entry points of a model that generates: prefill, decode and the vision tower."""
