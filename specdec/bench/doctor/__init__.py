"""What `specdec doctor` reports and checks, besides the kernels."""
