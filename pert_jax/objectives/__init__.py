"""The pretraining objectives, one to a file. Start with perlm.py, which is the PERT paper."""
