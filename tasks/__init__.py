"""Ready-made tasks and their models."""
