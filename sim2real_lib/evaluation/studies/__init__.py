"""Studies of what the image metrics do not measure. Each fills its fields of a `Studies` record."""
