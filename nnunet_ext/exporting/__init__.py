"""Model folders and ONNX files to hand to others."""
