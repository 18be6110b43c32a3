"""Private helpers that every floor shares."""
