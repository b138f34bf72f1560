"""Network diagrams."""
