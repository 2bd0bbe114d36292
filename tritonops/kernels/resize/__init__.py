"""Nearest and linear interpolation, at any rank."""
