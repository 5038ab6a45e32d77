"""Implementations of the forward and backward pass of a step."""
