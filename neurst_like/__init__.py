"""Train one Keras 3 model on any backend, with the same result."""
