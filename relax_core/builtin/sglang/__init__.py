"""Sampling on stock SGLang servers, and the ways in which weights reach them."""
