"""MoSE: SAM, prompted by a mixture of shape experts."""
