"""Writes a trained language model for `transformers` and for PEFT. It needs no torch."""
