"""The index arithmetic and the matrices of convolution algorithms, free of any target's memory and vectors."""
