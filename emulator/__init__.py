"""An emulated CUDA device for tests. It runs PTX with NumPy, and shares no code with opkiln."""
