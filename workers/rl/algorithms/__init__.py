"""One file for each algorithm. Their hyperparameters are in `orchestrator/core/algorithms.py`."""
