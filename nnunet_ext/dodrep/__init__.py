"""DoDRepNet: one U-Net for many partially labelled tasks."""
