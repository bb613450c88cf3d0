"""Turns the nodes of a step into a program for the interpreter in csrc/cpu/scan."""
