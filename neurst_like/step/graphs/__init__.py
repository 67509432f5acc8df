"""Traces, compiles and edits TensorFlow graphs. No other part of the step edits one."""
