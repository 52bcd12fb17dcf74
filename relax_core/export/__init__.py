"""From a run's weights to a folder that other programs load."""
