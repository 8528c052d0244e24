"""Synthetic-to-real translation of driving frames: the library under the notebooks."""

# For the processes that we start. With the default of 2,000, garbage collection takes about a fifth
# of the time of importing torch and diffusers.
GC_THRESHOLD = 20_000
