"""Tasks whose samples come from a dataset: SFT, DPO, reward models and classification."""
