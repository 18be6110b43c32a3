"""Every bound of the parity tests, with what it is a share of."""

BOUNDS = {
    "schedule": 1e-6,  # of the peak
    "float64": 1e-10,  # of the distance that the weights travelled
    "float32": 5e-5,  # of the distance that the weights travelled
    "loss": 2e-6,  # of the loss
}
