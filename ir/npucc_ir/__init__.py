"""npucc's intermediate representation. Internal: the public API is the `npucc` package."""
