"""From a question about revisions to a proven answer. `proof.py` is the place to start reading."""
