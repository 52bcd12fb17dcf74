"""Images between Pillow, the parts of a message and data URLs."""

import base64
import io
from typing import Any

from PIL.Image import Image


def image_part(image: Image) -> dict[str, Any]:
    file = io.BytesIO()
    image.convert("RGB").save(file, "PNG", compress_level=1)
    return {"type": "image", "image": file.getvalue()}


def data_url(image: Image) -> str:
    return f"data:image/png;base64,{base64.b64encode(image_part(image)['image']).decode()}"
