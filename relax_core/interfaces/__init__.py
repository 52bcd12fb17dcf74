"""The base class of each kind of component, one module for each."""
