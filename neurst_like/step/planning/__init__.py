"""Traces a step on the whole batch, and plans the phases that take it on micro-batches."""
