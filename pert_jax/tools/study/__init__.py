"""Compares pretraining objectives on one corpus, at an equal budget."""
