"""Scores a model, and runs its predictions, with the batches shared among the replicas."""
