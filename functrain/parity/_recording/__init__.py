"""Writing a trace of a PyTorch loop or a JAX loop."""
