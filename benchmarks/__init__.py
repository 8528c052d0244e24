"""The library's speed and memory, compared with a baseline that runs as published code does."""
