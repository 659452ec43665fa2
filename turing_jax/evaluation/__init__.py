"""From a model and labelled images to its metrics."""
