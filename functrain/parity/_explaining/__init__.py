"""Finding the cause of a difference, by checking known mistakes against the numbers."""
