"""XLA's particulars: tracing, sharding, and the forms that its CPU backend runs faster."""
