"""MoSE and DoDRepNet for nnU-Net v2. Imported at every interpreter start, so it imports nothing heavy."""
