"""Readers, tokenizers, and word and sentence boundaries."""
