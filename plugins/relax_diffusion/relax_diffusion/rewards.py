"""Image rewards that run in the scoring processes, which import no torch."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass

from PIL.Image import Image

from relax_core import UserError, option
from relax_core.data.rows import Row
from relax_core.interfaces.reward import Reply, Reward, Score

QUOTED = re.compile(r'"([^"]+)"|“([^”]+)”')


def image_of(reply: Reply) -> Image:
    assert reply.image
    return reply.image


@dataclass
class Compressibility(Reward):
    reads = ("images",)

    quality: int = option(95, "JPEG quality.", at_least=1, at_most=100)

    @property
    def batched(self) -> bool:
        return True

    def score(self, replies: Sequence[Reply]) -> list[Score]:
        return [-self._bits_a_pixel(image_of(reply)) for reply in replies]

    def _bits_a_pixel(self, image: Image) -> float:
        image.save(jpeg := io.BytesIO(), "JPEG", quality=self.quality)
        return 8 * jpeg.tell() / (image.width * image.height)


@dataclass
class Ocr(Reward):
    """1 if the image holds the wanted text. Otherwise 1 less the edit distance as a share of that text, down to 0."""

    reads = ("images",)

    one_line: bool = option(False, "Each image is one line of text, so none is searched for. Far faster.")

    @property
    def batched(self) -> bool:
        return self.one_line  # A search takes long enough to be worth spreading over the workers.

    def load(self) -> None:
        try:
            import onnxruntime  # noqa: F401
            from rapidocr import RapidOCR
        except ImportError as error:
            raise UserError(f"{error}. Install it with `pip install 'relax-diffusion[ocr]'`.") from error
        # One thread, since there is a worker for each core.
        settings = {"Global.log_level": "error", "EngineConfig.onnxruntime.intra_op_num_threads": 1}
        self._reader = RapidOCR(params=settings | {"Global.use_det": not self.one_line, "Global.use_cls": False})

    def check(self, row: Row) -> None:
        if not _wanted(row):
            raise UserError(f'{row.place}: the reward ocr needs a label, or a prompt with the text "in quotes".')

    def score(self, replies: Sequence[Reply]) -> list[Score]:
        scores: list[Score] = []
        for reply in replies:
            wanted = _wanted(reply.row)
            # An image in which no text is found gives a result without this field.
            found = _letters("".join(getattr(self._reader(image_of(reply)), "txts", None) or ()))
            errors = 0 if wanted in found else min(edit_distance(found, wanted), len(wanted))
            scores.append({"score": 1 - errors / len(wanted), "exact": float(not errors)})
        return scores


def edit_distance(first: str, second: str) -> int:
    above = list(range(len(second) + 1))
    for count, letter in enumerate(first, 1):
        row = [count]
        for index, other in enumerate(second):
            row.append(min(above[index] + (letter != other), above[index + 1] + 1, row[index] + 1))
        above = row
    return above[-1]


def _wanted(row: Row) -> str:
    if row.label is not None:
        return _letters(str(row.label))
    return _letters(quoted[1] or quoted[2]) if (quoted := QUOTED.search(str(row.prompt))) else ""


def _letters(text: str) -> str:
    return "".join(text.casefold().split())
