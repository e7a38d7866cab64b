"""Tuned operations. Each equals a plain one, which the tests write out."""
