"""Tiny models and contract suites, for the tests of Relax and of any plugin. Needs pytest."""
