"""The parts that views and screens are made of."""
