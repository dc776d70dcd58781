"""Renders reports for people. Nothing here needs torch."""
