"""A whole PyTorch run: finding its parts, making its trainer, and writing it back."""
