"""Small image data sets, held in memory as tensors."""
