"""Partial labels that grow: one more task for a model, and the missing labels for a data set."""
