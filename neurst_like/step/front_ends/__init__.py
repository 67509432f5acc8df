"""The two ways to say what a step computes: by an `Objective`, or by a model's own methods."""
