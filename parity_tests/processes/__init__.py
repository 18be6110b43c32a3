"""Programs that tests start as processes of their own."""

# In a cluster of CPU processes, only the first finds its programs in the compilation cache.
# On jax 0.12.1 their collectives then hang, with or without functrain.
WITHOUT_COMPILATION_CACHE = {"JAX_ENABLE_COMPILATION_CACHE": "false"}
