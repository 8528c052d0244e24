"""The objectives: the losses that distinguish the stages."""
