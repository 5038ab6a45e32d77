"""Recovery from non-finite steps, divergence and out-of-memory errors."""
