"""Opens a model with its input rows, and scores them."""
