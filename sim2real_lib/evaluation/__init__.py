"""Scores of runs and of directories, the studies, and the records that store their results."""
