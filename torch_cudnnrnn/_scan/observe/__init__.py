"""Watches one real step, for what a trace cannot show."""
