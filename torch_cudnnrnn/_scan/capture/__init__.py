"""Turns a step into something that can be called with all its tensors as arguments."""
