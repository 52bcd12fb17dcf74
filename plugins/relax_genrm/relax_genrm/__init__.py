"""Model judges for Relax, as rewards and as a service."""
