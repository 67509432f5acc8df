"""Bundled gin files."""
