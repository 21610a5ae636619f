"""Hooks that yield tensors. Nothing here knows OpenNMT: a seam describes the model in `layout`."""
