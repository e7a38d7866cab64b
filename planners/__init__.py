"""nnU-Net planner classes, installed as `nnunet_ext.planners`."""
