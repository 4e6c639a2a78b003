"""Where steps run: a CPU or a GPU, and the thread that drives it for each role."""
