"""The `.nir` file: a captured graph, before any fold, that is a SOURCE in its own right."""
