"""Telling color frames from the label maps, depth maps and other files of a tree."""

from sim2real_lib.streams.scan import Stream, Tree, scan_directory

__all__ = ["Stream", "Tree", "scan_directory"]
