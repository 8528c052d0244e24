"""The translators, their discriminators, and the frozen pretrained networks."""
