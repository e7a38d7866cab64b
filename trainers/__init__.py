"""nnU-Net trainer classes, installed as `nnunet_ext.trainers`."""
