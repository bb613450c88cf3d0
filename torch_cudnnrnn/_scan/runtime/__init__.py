"""Runs a scan: eagerly, in a compiled graph, in an exported one, or as the Python loop."""
