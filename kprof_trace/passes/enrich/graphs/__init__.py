"""CUDA and HIP graphs: their replays, and the operators that their captures show to be inside them."""
