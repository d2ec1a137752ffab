"""Model files, read into one flat set of nodes. `dialects/importer/graph.py` cuts that and traces it."""
