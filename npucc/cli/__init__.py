"""The `npucc` command."""
