"""Saving a run and going on from it. A trainer or a backend only supplies and restores its state."""
