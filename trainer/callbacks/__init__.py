"""What the training loop calls between steps: early stopping, checkpoints, progress and profiling."""
