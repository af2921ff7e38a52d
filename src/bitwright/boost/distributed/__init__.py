"""What the ranks of a job compute together.

The learner reaches other ranks only through `bitwright.support.cluster.Cluster`, so another back end has only
that class to implement. The rest of the learner sums integer arrays (`allreduce`) and takes values from the
root (`broadcast`). Every other collective is built here.

All ranks must make the same calls in the same order.
"""
