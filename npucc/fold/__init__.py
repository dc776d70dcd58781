"""Small named rules that match structure, and the driver that applies them."""
