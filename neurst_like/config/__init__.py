"""Gin, kept at the edge: nothing below this package imports it."""
