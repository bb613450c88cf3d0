"""Decides when each part of a step runs, forward and backward, and checks the outcome."""
