"""Transforms of a photo that keep its masks and boxes on their objects."""
