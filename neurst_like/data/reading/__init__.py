"""Data that is read from start to end, under both `Trainer` and `fit`, in training and evaluation.

A `Reader` gives one process's passes, `Epochs` keeps the place in them, and `Rounds` keeps the
ranks agreed on what they have read, and deals it out.
"""
