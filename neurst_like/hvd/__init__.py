"""Horovod's Keras API, on any backend."""
