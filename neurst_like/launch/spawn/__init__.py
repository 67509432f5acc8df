"""`spawn`: runs a function of the caller's as `run` runs a script, and returns its value."""
