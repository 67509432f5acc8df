"""Turns the graph of a step on the whole batch into that of one micro-batch.

Each tensor becomes one of three things: the micro-batch's *rows* of it, a *partial* result that
the micro-batches add up to it, or the *whole* tensor. An op runs on rows only if `rules` says that
it keeps them apart. Wherever an op needs the whole of a tensor that is split, the micro-batches
*meet*: they sum or gather it. The backward pass is partitioned like any other ops.
"""
