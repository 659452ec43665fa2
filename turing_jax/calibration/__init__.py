"""From a head's outputs to a verdict with stated rates. Arrays in, arrays out."""
