"""Run folders, and the transformers and Orbax formats. Reading them runs no code of theirs."""
