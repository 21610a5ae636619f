"""Small programs in the shape of well-known public ones. Each can have some faults planted."""
