"""The commands. None imports TensorFlow in the launching process."""
