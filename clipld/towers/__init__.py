"""Mapping from a parameter name to its tower and depth, by an allowlist of name patterns."""
