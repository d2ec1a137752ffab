"""Keras files. `conversion` has Keras turn one into a SavedModel, in a process that alone imports the other modules."""
