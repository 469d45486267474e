"""Optimizers that change the gradients and leave the step to another optimizer."""
