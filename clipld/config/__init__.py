"""Typed settings, read from flags, keywords and YAML."""
