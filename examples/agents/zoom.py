"""The model must zoom in to read a small number. Run as a script with a folder, it draws the pictures and rows."""

import json
import random
import re
import sys
from pathlib import Path

from PIL import Image, ImageDraw
from relax_agents.toolbox import Toolbox

SIDE, SHOWN = 1024, 256


class Zoom:
    def reset(self, metadata: dict, label: int) -> Image.Image:
        self._picture, self._label = Image.open(metadata["picture"]), label
        self._toolbox = Toolbox([self.zoom])
        self.tools = self._toolbox.schemas
        return self._picture.resize((SHOWN, SHOWN))

    def zoom(self, row: int, column: int) -> Image.Image:
        """Shows one cell of a 4 by 4 grid over the picture, in full detail.

        Args:
            row: From 0 at the top to 3.
            column: From 0 at the left to 3.
        """
        if not {row, column} <= {0, 1, 2, 3}:
            raise ValueError("row and column go from 0 to 3")
        return self._picture.crop((column * SHOWN, row * SHOWN, (column + 1) * SHOWN, (row + 1) * SHOWN))

    def step(self, reply: dict) -> tuple[list[dict], float, bool]:
        if answers := self._toolbox.answer(reply):
            return answers, 0.0, False
        return [], float(re.findall(r"\d+", reply["content"])[-1:] == [str(self._label)]), True


if __name__ == "__main__":
    folder, chance = Path(sys.argv[1]).resolve(), random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "rows.jsonl").open("w") as rows:
        for index in range(200):
            x, y = (chance.randrange(4) * SHOWN + chance.randrange(20, SHOWN - 60) for _ in "xy")
            picture, number = Image.new("RGB", (SIDE, SIDE), "white"), chance.randrange(1000, 10000)
            draw = ImageDraw.Draw(picture)
            draw.rectangle((x - 8, y - 8, x + 40, y + 22), outline="red", width=4)
            draw.text((x, y), str(number), fill="black", font_size=13)
            picture.save(path := folder / f"{index}.png")
            prompt = f"Which number is in the red box of picture {index}? Zoom in if you cannot read it."
            print(json.dumps({"prompt": prompt, "picture": str(path), "label": number}), file=rows)
