"""Runs a recurrence that the user wrote. docs/architecture.md follows a step through it."""
