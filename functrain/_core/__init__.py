"""What every package builds on: checks, leaves by name, float32 arithmetic and XLA's ways."""
