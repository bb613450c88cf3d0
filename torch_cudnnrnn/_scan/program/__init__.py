"""A typed program for one row of the batch, which knows no target, and the rules that write it."""
