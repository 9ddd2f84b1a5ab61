"""Writing a model for ONNX Runtime, WSInfer and timm."""
