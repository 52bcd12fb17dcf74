import io
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from relax_core import UserError
from relax_core.data import media_files
from relax_core.data.media_files import image_size, read_image, read_sound

GRADIENT = Image.linear_gradient("L").resize((96, 64)).convert("RGB")


def encoded(image, format, **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("missing", [2, 30])
@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_without_its_last_bytes_loads(missing, progressive):
    pixels = np.asarray(read_image(encoded(GRADIENT, "JPEG", progressive=progressive)[:-missing]), float)
    assert np.abs(pixels - np.asarray(GRADIENT))[:32].max() < 8


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_rotation_is_honoured(format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    data = encoded(GRADIENT.rotate(90, expand=True), format, exif=exif)
    assert image_size(data) == GRADIENT.size
    assert np.abs(np.asarray(read_image(data), float) - np.asarray(GRADIENT)).max() < 8


@pytest.mark.parametrize(
    ("mode", "colour", "expected"),
    [("RGBA", (0, 0, 0, 0), 255), ("LA", (9, 255), 9), ("1", 1, 255), ("I;16", 0x8000, 128)],
)
def test_every_mode_becomes_rgb(mode, colour, expected):
    assert read_image(encoded(Image.new(mode, (4, 4), colour), "PNG")).getpixel((0, 0)) == (expected,) * 3


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), (b"", "not an image"), (b"<html>", "not an image"), (encoded(GRADIENT, "PNG")[:60], "")],
    ids=["missing", "empty", "text", "cut"],
)
def test_a_broken_image_is_named(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "cat.png").write_bytes(content)
    with pytest.raises(UserError, match=f"Cannot read the image .*cat.png: .*{cause}"):
        read_image(str(tmp_path / "cat.png"))


@pytest.mark.parametrize("side", [10_000, 14_000])
@pytest.mark.parametrize("read", [read_image, image_size])
def test_a_huge_image_is_refused_before_it_is_decoded(read, side):
    with pytest.raises(UserError, match=r"more than [\d,]+ pixels"):
        read(f"P4 {side} {side} ".encode())


def test_a_url_is_fetched_up_to_a_limit(tmp_path, monkeypatch):
    GRADIENT.save(tmp_path / "a.png")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        assert read_image(f"{url}/a.png").tobytes() == GRADIENT.tobytes()
        with pytest.raises(UserError, match=r"b\.png: the server answers 404"):
            read_image(f"{url}/b.png")
        monkeypatch.setattr(media_files, "MAX_DOWNLOAD_BYTES", 10)
        with pytest.raises(UserError, match="larger than"):
            read_image(f"{url}/a.png")
        server.shutdown()


def test_a_sound_becomes_one_channel_at_the_models_rate(sound):
    path = sound(0.5, rate=44100, channels=2)["audio"]
    assert read_sound(path, 16000).shape == (8000,)
    np.testing.assert_array_equal(read_sound(Path(path).read_bytes(), 16000), read_sound(path, 16000))
    with pytest.raises(UserError, match="Cannot read the sound given as 4 bytes"):
        read_sound(b"RIFF", 16000)
