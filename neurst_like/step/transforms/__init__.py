"""Changes to a model's weights that lie outside the step's arithmetic: freezing, LoRA, pruning."""
