"""The torch back end: Triton kernels on CUDA, and plain operations everywhere else."""
