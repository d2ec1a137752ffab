"""Model files, read into one flat set of nodes. `dialects/graph.py` cuts that and traces it."""
