"""What an optimizer is made of: a driver for each rule, inside any number of wrappers."""
