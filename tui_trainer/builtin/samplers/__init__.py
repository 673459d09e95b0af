"""Samplers: `length(dataset)` is the size of a pass, and `order(dataset, seed)` its indexes.

An order depends on nothing but the data set and the seed, so a pass can be taken up again anywhere.
"""
