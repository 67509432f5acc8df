"""What backends, tasks and the trainer expect of each other."""
