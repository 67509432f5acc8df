"""Sources of examples, and the order in which they are read. Imports no TensorFlow."""
