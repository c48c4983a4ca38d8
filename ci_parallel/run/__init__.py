"""Puts one run together from the other layers."""
