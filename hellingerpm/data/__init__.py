"""Tables, formulas and design matrices."""
