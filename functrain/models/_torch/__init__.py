"""All that imports torch: running a module on tensors without data, and on real ones."""
