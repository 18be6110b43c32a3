"""One reader for each kind of live program."""
