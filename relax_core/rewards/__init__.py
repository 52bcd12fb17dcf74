"""From scored outputs to advantages, for any task that learns from rewards."""
