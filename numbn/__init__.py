"""Batch normalization in Numba, and exact folding of it into weights."""
