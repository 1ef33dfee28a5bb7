"""What Kineto, PyTorch's profiler, adds to Chrome's JSON trace format."""
