"""Turns a program into the words that the interpreter in csrc/cpu/scan runs."""
