"""From downloads and clinic folders to an nnU-Net data set."""
