"""Whose request it is, and what the operator has granted them."""
