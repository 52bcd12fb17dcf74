"""Writes a tiny checkpoint with random weights."""

import argparse
from pathlib import Path

import torch

from relax_core.testing.tiny import VOCAB_SIZE, tiny_tokenizer
from relax_sprig.bridge import SprigModel
from relax_sprig.network import Sprig, SprigConfig


def write_random_checkpoint(folder: Path, vocab_size: int = VOCAB_SIZE) -> None:
    torch.manual_seed(0)
    network = Sprig(SprigConfig(vocab_size))
    SprigModel(network).save(network.state_dict(), folder)
    tiny_tokenizer().save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m relax_sprig", description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if folder.exists():
        parser.error(f"{folder} already exists.")
    write_random_checkpoint(folder)
