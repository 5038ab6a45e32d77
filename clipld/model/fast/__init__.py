"""The fast path: the stock outputs and, without `backward_skip`, gradients, up to rounding."""
