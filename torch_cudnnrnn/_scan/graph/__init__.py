"""One step as a graph of ATen operators, and the table of what is known about each."""
