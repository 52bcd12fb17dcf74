"""Puts a row's images, videos and sounds into its messages as parts. It opens none of them."""

import base64
import os
import re
from typing import Any
from urllib.parse import unquote

from relax_core.data.conversation import MEDIA_KINDS, Message
from relax_core.data.record import Record, decoded, is_blank

Part = dict[str, Any]

PART_KINDS = {name: kind for kind in MEDIA_KINDS for name in (kind, f"{kind}_url", f"input_{kind}")}
SOURCE_KEYS = ("bytes", "data", *PART_KINDS, "url", "path")
BASE64 = re.compile(r"[A-Za-z0-9+/\r\n]{32,}={0,2}\s*")


def attach_media(messages: list[Message], record: Record) -> list[Message]:
    """Gives each marker the next item of its column. Content without media becomes plain text."""
    columns = {kind: items for kind in MEDIA_KINDS if (items := _column(record, kind)) is not None}
    contents = [_parts(message["content"], list(columns), record) for message in messages]
    markers = [part for content in contents for part in content if part[part["type"]] is None]
    if not markers:
        markers = [{"type": kind, kind: None} for kind, items in columns.items() for _ in items]
        first_user = next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)
        contents[first_user][:0] = markers
    for kind in MEDIA_KINDS:
        slots, items = [part for part in markers if part["type"] == kind], columns.get(kind, [])
        if len(slots) != len(items):
            raise record.error(f"the text has {len(slots)} <{kind}> markers, but the row has {len(items)} {kind}s.")
        for slot, item in zip(slots, items, strict=True):
            slot[kind] = _media(kind, item, record)
    return [message | {"content": _content(parts)} for message, parts in zip(messages, contents, strict=True)]


def _column(record: Record, kind: str) -> list[Any] | None:
    keys = record.filled([f"{kind}s", kind])
    if len(keys) > 1:
        raise record.error(f"both {' and '.join(keys)} are filled. Keep one.")
    if not keys:
        return None
    value = decoded(record.get(keys[0]))
    is_frames = keys == ["video"] and value != []
    return value if isinstance(value, list) and not is_frames else [value]


def _parts(content: str | list[Any], marked: list[str], record: Record) -> list[Part]:
    """A marker, or a part that names no source, gives a part whose source is None."""
    parts: list[Part] = []
    for part in [content] if isinstance(content, str) else content:
        fields = part if isinstance(part, dict) else {"text": part}
        if kind := PART_KINDS.get(str(fields.get("type"))):
            parts.append({"type": kind, kind: _media(kind, fields, record) if _inner(fields) is not None else None})
        elif isinstance(text := fields.get("text"), str):
            if surrogate := not text.isascii() and re.search("[\ud800-\udfff]", text):
                raise record.error(f"the text holds {surrogate[0]!r}, which is half of a character.")
            pieces = re.split(f"<({'|'.join(marked)})>", text) if marked else [text]
            for index, piece in enumerate(pieces):
                if piece:
                    parts.append({"type": piece, piece: None} if index % 2 else {"type": "text", "text": piece})
        else:
            raise record.error(f"a part of a message must be text, an image, a video or audio, not {part!r:.80}.")
    return parts


def _content(parts: list[Part]) -> str | list[Part]:
    return parts if any(part["type"] != "text" for part in parts) else "".join(part["text"] for part in parts)


def _inner(holder: dict[str, Any]) -> Any:
    return next((holder[key] for key in SOURCE_KEYS if holder.get(key)), None)


def _media(kind: str, value: Any, record: Record) -> Any:
    while isinstance(value, dict) and (inner := _inner(value)) is not None:
        value = inner
    if kind != "video":
        return _source(value, record)
    return [_media("image", frame, record) for frame in (value if isinstance(value, list) and value else [value])]


def _source(value: Any, record: Record) -> str | bytes:
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str) or is_blank(value):
        raise record.error(f"media must be a path, a URL, base64 or bytes, not {value!r:.80}.")
    if value.startswith("file://"):
        value = unquote(value.removeprefix("file://"))
    elif re.match(r"\w+://", value):
        return value
    is_data_url = value.startswith("data:")
    path = "" if is_data_url else os.path.join(record.folder, os.path.expanduser(value))
    if not is_data_url and (not BASE64.fullmatch(value) or os.path.exists(path)):
        return path
    try:
        return base64.b64decode("".join(value.rpartition(",")[2].split()), validate=True)
    except ValueError as error:
        raise record.error(f"{value!r:.80} is neither a file nor valid base64 ({error}).") from error
