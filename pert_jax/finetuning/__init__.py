"""Fine-tuning and `predict`, and the tasks that they run. `tasks.py` lists those."""
