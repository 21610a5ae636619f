"""Turns numbers into findings, and decides what to do about a non-finite step."""
