"""Backend-neutral checkpoints, and the lock on a run folder. Imports no TensorFlow."""
