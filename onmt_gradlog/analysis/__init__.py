"""Passes of our own over a model, written once for every adapter."""
