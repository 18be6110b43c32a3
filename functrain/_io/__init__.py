"""Files that are whole or absent, and the safetensors format."""
