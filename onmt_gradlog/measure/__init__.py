"""Pure functions from tensors to numbers. Each reduces on the device, then copies once."""
