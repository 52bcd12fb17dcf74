"""The loss-mask dialects for chat templates."""
