"""What a run shows of itself: summaries, timings and profiler traces."""
