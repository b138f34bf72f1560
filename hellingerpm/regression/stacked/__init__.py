"""The default fit of many small linear models with equal shapes, as one batch."""
