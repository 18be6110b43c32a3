"""L-BFGS, which evaluates the loss itself and so is no rule for one leaf."""
