"""Whole jobs, assembled from the layers below. The commands are thin wrappers of these."""
