"""Fusion of whole models. Internal."""
