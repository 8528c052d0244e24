"""From a directory of frames, or a built-in dataset, to training batches."""
