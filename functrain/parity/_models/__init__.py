"""`compare_models`: the first torch module whose result a JAX model does not reproduce."""
