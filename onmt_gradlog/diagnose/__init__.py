"""Turns numbers into findings."""
