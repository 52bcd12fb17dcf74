"""The megatron-core training backend for Relax."""
