"""How the leaves of a JAX tree correspond to the tensors of a torch model."""
