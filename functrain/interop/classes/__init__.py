"""What we know of torch's optimizer and scheduler classes, and the calls that match them."""
