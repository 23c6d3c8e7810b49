"""What can be learnt of the benchmark's kernels without a GPU. It is all counts, and no times."""
