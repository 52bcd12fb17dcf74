"""SGLang takes a prompt's images as files, with one placeholder for each, and expands those by itself."""

import base64
import io
from typing import Any

from relax_core.data import media_files
from relax_core.errors import UserError
from relax_core.interfaces.engine import Request
from relax_core.media import Picture


class Pictures:
    def __init__(self, request: Request) -> None:
        self._expanded, self.prompt = request.prompt.tolist(), list[int]()
        self._files, self._slot_ids, done = list[str](), set[int](), 0
        for start, media in request.media:
            if not media.picture:
                raise UserError("The engine sglang reads images, but neither video nor sound.")
            self.prompt += [*self._expanded[done:start], *media.picture.placeholder.tolist()]
            self._files.append(_encoded(media.picture))
            self._slot_ids.add(int(media.ids[media.slots[0]]))
            done = start + len(media.ids)
        self.prompt += self._expanded[done:]

    def fields(self, count: int) -> dict[str, Any]:
        return {"image_data": [self._files] * count, "return_prompt_token_ids": True} if self._files else {}

    def would_misread(self, reply: list[int]) -> bool:
        """A reply that holds a placeholder cannot be sent back, since the server would look for its image."""
        return bool(self._slot_ids) and not self._slot_ids.isdisjoint(reply)

    def check(self, answer: dict[str, Any]) -> None:
        if (
            self._files
            and answer.get("output_ids")
            and answer["prompt_token_ids"][: len(self._expanded)] != self._expanded
        ):
            raise UserError(
                "SGLang turns an image into other tokens than the trainer does. Keep data.min_pixels and "
                "data.max_pixels within the model's own limits."
            )


def _encoded(picture: Picture) -> str:
    file = io.BytesIO()
    media_files.read_image(picture.source).resize(picture.size).save(file, "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
