"""Linear models with absorbed factors, whose time and memory are linear in the rows."""
