"""Datasets of single examples, from Hugging Face, PyTorch, Grain and pandas, as sources."""
