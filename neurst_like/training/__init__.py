"""The step that is the same everywhere, and the loop around it."""
