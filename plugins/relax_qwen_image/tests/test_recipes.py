from pathlib import Path

import pytest
from relax_qwen_image.testing import tiny_pipeline

from relax_core.cli import main


@pytest.mark.parametrize("recipe", sorted(Path(__file__).parents[1].glob("recipes/*.yaml")), ids=lambda path: path.stem)
def test_a_recipe_passes_the_check(recipe, tmp_path, capsys):
    tiny_pipeline().save_pretrained(tmp_path / "model")
    (tmp_path / "prompts.txt").write_text("".join(f'a door with the number "{number}"\n' for number in range(100)))
    paths = [f"model.path={tmp_path}/model", f"data.path={tmp_path}/prompts.txt"]
    assert main(["check", str(recipe), *paths, "reward.name=compressibility"]) == 0
    assert "prompts to train on" in capsys.readouterr().out
