"""Runs Relax on a Ray cluster."""
