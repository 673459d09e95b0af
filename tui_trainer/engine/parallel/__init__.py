"""Several ranks, by `torch.distributed`."""
