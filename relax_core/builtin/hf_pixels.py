"""Holds an image processor to the pixel limits. Each family of processors takes them in its own way."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

from relax_core.data.media_files import Size
from relax_core.interfaces.bridge import MediaSettings


class Sizing(NamedTuple):
    size: Size  # to scale the image to
    options: dict[str, Any]  # for the processor
    shape: Hashable  # images of one shape take equally many tokens


def sizing(images: Any, size: Size, limits: MediaSettings, default_most: float = math.inf) -> Sizing:
    own = {name: value for name, value in dict(images.size or {}).items() if value}
    least, most = limits.min_pixels or 0, limits.max_pixels

    def scale(area: float) -> float:
        return math.sqrt(min(max(area, least), most or math.inf) / math.prod(size))

    if hasattr(images, "merge_size") and own.keys() == {"shortest_edge", "longest_edge"}:
        # Qwen's. Despite their names, these two are areas.
        largest = most or max(least, min(own["longest_edge"], default_most))
        bounds = {"shortest_edge": least or min(own["shortest_edge"], largest), "longest_edge": largest}
    elif hasattr(images, "max_image_size") and own.keys() == {"longest_edge"}:
        # SmolVLM's, which scale every image to one width or height, and then up to whole tiles.
        tile, area = images.max_image_size["longest_edge"], math.prod(size) * (own["longest_edge"] / max(size)) ** 2
        tiles = round(max(size) * scale(area) / tile, 6)
        bounds = {"longest_edge": tile * (max(1, int(tiles)) if most else math.ceil(tiles))}
    else:
        width, height = (max(1, int(side * scale(math.prod(size)))) for side in size)
        return Sizing((width, height), {}, (width, height))
    return Sizing(size, {"size": bounds}, images.get_number_of_image_patches(*size[::-1], {"size": dict(bounds)}))
