"""Opens images and sounds. A source is a path, a URL or bytes, and whatever is wrong with it is one UserError."""

import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from relax_core.errors import UserError
from relax_core.storage import cache, s3

Source = str | bytes
Size = tuple[int, int]  # width, height

MAX_DOWNLOAD_BYTES = 2**28
DOWNLOAD_SECONDS = 30
# Qwen's processors refuse more than 200:1. Past this, the short side is stretched.
MAX_ASPECT = 190
MAX_STRETCHED_SIDE = 2**14
# A tower gives no token for less.
MIN_SECONDS = 0.1
MAX_SECONDS = 3600

_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_TURNED_SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations


def image_size(source: Source) -> Size:
    """That of `read_image`, from the header alone."""
    with _opened(source, "image") as file, _image(file) as image:
        # Called on the base class, since a PNG would be decoded to look for EXIF data after its pixels.
        sideways = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in _TURNED_SIDEWAYS
        return _within_aspect((image.height, image.width) if sideways and image.format != "TIFF" else image.size)


def read_image(source: Source) -> Image.Image:
    """In RGB, upright, and with anything transparent on white."""
    with _opened(source, "image") as file:
        data = file.read()
        # Files are often cut short. Given its end marker, the decoder fills in the rest.
        with _image(io.BytesIO(data + _JPEG_END if data.startswith(_JPEG_START) else data)) as stored:
            image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I;16"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB").resize(_within_aspect(image.size))


def sound_seconds(source: Source) -> float:
    soundfile, _ = _audio_libraries()
    with _opened(source, "sound") as file:
        return soundfile.info(file).duration


def read_sound(source: Source, rate: int, max_seconds: float = MAX_SECONDS) -> NDArray[np.float32]:
    """One channel, with `rate` samples a second."""
    soundfile, soxr = _audio_libraries()
    with _opened(source, "sound") as file, soundfile.SoundFile(file) as sound:
        if (seconds := sound.frames / sound.samplerate) > max_seconds:
            raise ValueError(f"it lasts {seconds:.1f} s, and the model hears at most {max_seconds:g} s")
        if not sound.frames:
            raise ValueError("it is empty")
        samples = soxr.resample(sound.read(dtype="float32", always_2d=True).mean(1), sound.samplerate, rate)
    return np.pad(samples, (0, max(0, int(MIN_SECONDS * rate) - len(samples))))


def _audio_libraries() -> tuple[Any, Any]:
    try:
        import soundfile
        import soxr
    except ImportError as error:
        raise UserError("The data has audio. Run: pip install 'relax-core[audio]'") from error
    return soundfile, soxr


def _within_aspect(size: Size) -> Size:
    if max(size) <= MAX_ASPECT * min(size):
        return size
    long = min(max(size), MAX_STRETCHED_SIDE)
    short = math.ceil(long / MAX_ASPECT)
    return (long, short) if size[0] > size[1] else (short, long)


@contextmanager
def _image(file: BinaryIO) -> Iterator[Image.Image]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about damaged metadata
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        try:
            with Image.open(file) as image:
                yield image
        except UnidentifiedImageError as error:
            raise ValueError("it is not an image file. For a video, list its frames") from error
        except (Image.DecompressionBombWarning, Image.DecompressionBombError) as error:
            raise ValueError(f"it has more than {Image.MAX_IMAGE_PIXELS:,} pixels") from error


@contextmanager
def _opened(source: Source, noun: str) -> Iterator[BinaryIO]:
    try:
        if isinstance(source, str) and s3.is_s3(source):
            with cache.local_file(s3.named(source)).open("rb") as file:
                yield file
        elif isinstance(source, bytes) or "://" in source:
            yield io.BytesIO(source if isinstance(source, bytes) else _download(source))
        else:
            with open(source, "rb") as file:
                yield file
    except Exception as error:  # Decoders raise all sorts.
        name = source if isinstance(source, str) else f"given as {len(source)} bytes"
        cause = getattr(error, "strerror", None) or getattr(error, "error_string", None) or str(error)
        raise UserError(f"Cannot read the {noun} {name}: {cause.rstrip('.')}.") from error


def _download(url: str) -> bytes:
    import httpx2

    data = bytearray()
    with httpx2.stream("GET", url, follow_redirects=True, timeout=DOWNLOAD_SECONDS) as response:
        if response.is_error:
            raise ValueError(f"the server answers {response.status_code}")
        for chunk in response.iter_bytes():
            data += chunk
            if len(data) > MAX_DOWNLOAD_BYTES:
                raise ValueError(f"it is larger than {MAX_DOWNLOAD_BYTES >> 20} MiB")
    return bytes(data)
