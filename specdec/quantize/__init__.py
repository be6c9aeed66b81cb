"""`specdec quantize`: MLWQ on calibration text, written as compressed-tensors. docs/quantization.md has the method."""
