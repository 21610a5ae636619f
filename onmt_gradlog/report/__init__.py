"""A run at a glance: as text for the terminal, and as one HTML page."""
