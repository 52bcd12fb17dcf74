"""Draw pictures of one coloured shape each into a folder, with questions.jsonl beside them."""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

PICTURES, SIDE = 96, 256
COLOURS = ("red", "green", "blue", "yellow", "purple", "black")
CORNERS = {"triangle": 3, "square": 4, "circle": 64}

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/shapes")
folder.mkdir(parents=True, exist_ok=True)
rng = random.Random(0)
with (folder / "questions.jsonl").open("w") as rows:
    for number in range(PICTURES):
        colour, shape, radius = rng.choice(COLOURS), rng.choice(list(CORNERS)), rng.randint(50, 90)
        x, y = (rng.randint(radius, SIDE - radius) for _ in "xy")
        picture = Image.new("RGB", (SIDE, SIDE), "white")
        ImageDraw.Draw(picture).regular_polygon((x, y, radius), CORNERS[shape], fill=colour)
        picture.save(folder / f"{number}.png")
        row = {"prompt": "<image>What is in the picture?", "answer": f"{colour} {shape}", "images": [f"{number}.png"]}
        print(json.dumps(row), file=rows)
