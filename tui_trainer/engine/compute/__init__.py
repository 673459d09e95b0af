"""Where and how tensors are computed: device, precision, seeds and modes."""
