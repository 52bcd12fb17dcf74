"""Video for the Qwen-VL families, from a list of frames. transformers' own video processors need torchvision."""

from typing import Any

import numpy as np
from transformers import BatchFeature
from transformers.video_utils import VideoMetadata

# What Qwen's own tools assume of a list of frames, and allow each frame.
FRAMES_PER_SECOND = 2
MAX_TOKENS_PER_FRAME = 768


class FramePatches:
    """Takes the place of a video processor. A patch spans several frames, which for an image are copies of it."""

    def __init__(self, image_processor: Any) -> None:
        self._images = image_processor
        self.merge_size, self.temporal_patch_size = image_processor.merge_size, image_processor.temporal_patch_size
        self.max_pixels = MAX_TOKENS_PER_FRAME * (image_processor.patch_size * self.merge_size) ** 2

    @staticmethod
    def suits(image_processor: Any) -> bool:
        return type(image_processor).__name__.startswith("Qwen2VLImageProcessor")

    def __call__(self, videos: list[list[np.ndarray]], *, size: dict[str, int], **_: Any) -> BatchFeature:
        [frames], depth = videos, self.temporal_patch_size
        images = self._images([*frames, *[frames[-1]] * (-len(frames) % depth)], size=size, return_tensors="np")
        _, rows, columns = images["image_grid_thw"][0]
        patches = images["pixel_values"].reshape(-1, depth, rows * columns, 3, depth, self._images.patch_size**2)
        patches = patches[:, :, :, :, 0].transpose(0, 2, 3, 1, 4)
        metadata = VideoMetadata(len(frames), FRAMES_PER_SECOND, frames_indices=list(range(len(frames))))
        return BatchFeature(
            {
                "pixel_values_videos": patches.reshape(len(patches) * rows * columns, -1),
                "video_grid_thw": np.array([[len(patches), rows, columns]]),
                "video_metadata": [metadata],
            }
        )
