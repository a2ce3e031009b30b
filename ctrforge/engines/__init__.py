"""The two engines that train and score a graph: real HugeCTR, and the embedded PyTorch engine."""
