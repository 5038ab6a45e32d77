"""Callbacks and documents that report on a run."""
