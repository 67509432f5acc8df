"""Saves a run's last finished step: on a signal, or from a replica that outlives another."""
