"""The protocol that callbacks follow, and what they are given."""
