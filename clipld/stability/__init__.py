"""Gradient clipping, and detection and diagnosis of non-finite steps, for any training loop."""
