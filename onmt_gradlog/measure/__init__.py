"""Pure functions from tensors to numbers, over one kernel for the CPU and one for any device."""
