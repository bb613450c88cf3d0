"""What can run the part of a loop that goes step by step."""
