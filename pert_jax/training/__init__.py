"""The mesh, optimiser, step, loop, checkpoints and metrics that every task shares."""
