"""Runs the recurrent layers of a Keras 3 model on unpad's engine, under TensorFlow, JAX or PyTorch.

Importing this module imports no Keras, so it does not settle the back end.
"""

from ._convert import accelerate, restore

__all__ = ["accelerate", "restore"]
