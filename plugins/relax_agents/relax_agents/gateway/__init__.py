"""The HTTP server through which agents call the policy."""
