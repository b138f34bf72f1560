"""Redundancy analysis of a measurement design."""
