"""The update: which rule each parameter takes, one file a rule, and the driver of the fused kernels."""
