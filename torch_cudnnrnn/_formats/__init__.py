"""Other frameworks' weights and files."""
