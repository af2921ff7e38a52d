"""Products and sums over stored codes. These modules choose a kernel, and shape its operands."""
