"""Inference with a dual encoder."""
