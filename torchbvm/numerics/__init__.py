"""Gaussian algebra, maximisation, batching and weighted points. Knows only tensors."""
