"""From text to batches: preparation.py tokenises, packing.py packs, and pipeline.py corrupts."""
