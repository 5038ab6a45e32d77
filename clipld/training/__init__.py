"""The training loop, its step, and the selection of the weights to save."""
