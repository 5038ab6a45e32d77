"""Conversion of a trained model for other libraries."""
