"""Every bound of the parity tests, with what it is a share of."""

BOUNDS = {
    "schedule": 1e-6,  # of the peak
    "float64": 1e-10,  # of the distance that the weights travelled
    "float32": 5e-5,  # of the distance that the weights travelled
    "float32 scalars": 1e-6,  # of the distance: torch keeps NAdam's and ASGD's in float32
    "bfloat16 products": 0.1,  # of the distance, in Frobenius norm: Muon multiplies in bfloat16
    "loss": 2e-6,  # of the loss
}
