"""What we know of flax's and equinox's layer types, and of torch's tensors."""
