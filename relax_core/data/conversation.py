"""The one form that every layout of supervised data is read into."""

from dataclasses import dataclass, field
from typing import Any, Literal

# OpenAI's form: `role` and `content`, and where given `tool_calls` (with `arguments` as an object), `tool_call_id`,
# `name`, `reasoning_content` and `learn` (a bool). The content is text or, only if it holds media, a list of parts:
# {"type": "text", "text": ...} and {"type": KIND, KIND: SOURCE}. A source is an absolute path, a URL or bytes;
# a video's is a list of those, one for each frame.
Message = dict[str, Any]

MEDIA_KINDS = ("image", "video", "audio")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)

    # "strings" came from a bare prompt and completion, and can do without a chat template.
    # A "document" is one assistant message that never gets one.
    form: Literal["chat", "strings", "document"] = "chat"

    @property
    def media(self) -> list[dict[str, Any]]:
        """The parts that are not text, in order."""
        contents = [message["content"] for message in self.messages if isinstance(message["content"], list)]
        return [part for content in contents for part in content if part["type"] in MEDIA_KINDS]
