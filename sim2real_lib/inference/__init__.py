"""Inference with a trained model: on an image, a directory or a video, or as an ONNX file."""

from sim2real_lib.inference.model import load, translate_image

__all__ = ["load", "translate_image"]
