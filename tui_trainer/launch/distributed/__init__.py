"""Starts or finds the other ranks, and keeps in touch with them outside the collectives."""
