"""Zero-shot classification and retrieval metrics."""
