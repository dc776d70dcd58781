"""Every option of a compilation, each declared once."""
