"""A model as one ONNX file. Only `onnx_model` is imported without the extra."""
