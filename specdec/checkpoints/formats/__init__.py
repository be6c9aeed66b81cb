"""One file for each way that checkpoints store quantised weights. All are read into `kernels.coded.Coded`."""
