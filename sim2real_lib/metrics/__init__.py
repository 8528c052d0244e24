"""Image metrics, their confidence intervals, and the studies' metrics: tensors in, numbers out."""
