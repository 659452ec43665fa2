"""Plots, pages and tables, from metrics and scores alone."""
