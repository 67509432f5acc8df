"""Starts and watches the processes of a job. Only `worker` imports TensorFlow."""
