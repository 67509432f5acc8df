"""Keras's callbacks in a job: running them, and carrying their state and edits over a resume."""
