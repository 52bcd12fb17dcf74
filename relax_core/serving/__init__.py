"""Pools of model servers, for the policy, judges and teachers alike."""
