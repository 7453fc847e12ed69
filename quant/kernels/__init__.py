"""Our CUDA kernels: the sources in cuda/, their run-time compiler, and a thin launcher for each."""
