"""Flax NNX modules. Weights are drawn with NumPy, so building a network compiles nothing."""
