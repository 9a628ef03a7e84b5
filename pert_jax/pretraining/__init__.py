"""The parts of pretrain.py: its batches, held-out scores, defaults and messages."""
