"""Keeps the ranks' weights equal in a script that has its own loop, or Keras's stock `fit`."""
