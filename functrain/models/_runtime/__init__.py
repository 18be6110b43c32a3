"""Functions whose text is copied into the source that needs them, without their annotations.

So they use only `jax`, `jnp`, `np` and each other, and no two have the same name.
"""
