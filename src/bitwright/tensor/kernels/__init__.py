"""The vector kernels behind `NdArrayQTensor`. They take plain arrays and check nothing."""
