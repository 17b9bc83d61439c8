"""Grids of training runs on an equal budget, and analyses of what a model does."""
