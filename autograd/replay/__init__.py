"""Decide once, then only launch: a stretch of a model as one autograd node that replays recorded launches."""
