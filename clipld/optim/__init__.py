"""Optimizers with layer-wise learning rate decay, and learning rate schedules."""
