"""Devices, process groups and file serialization."""
