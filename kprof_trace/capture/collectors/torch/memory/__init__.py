"""Records allocations, and which tensors hold them."""
