"""Small torch models and their JAX ports. Each `build(seed, mistake)` plants one mistake, or none.

It returns the four arguments of `compare_models`. `MISTAKES` gives, for each mistake, the torch
module at fault and some words of its cause, or None if no cause is expected.
"""
