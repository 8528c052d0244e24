"""The built-in dataset: a seeded renderer of short sequences, each shaded for both domains."""

STREETS = "streets"
