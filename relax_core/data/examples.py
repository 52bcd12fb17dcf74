"""Recognises the layout of a row of supervised data, and reads it into conversations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from relax_core.config import DataConfig
from relax_core.data.attachments import attach_media
from relax_core.data.conversation import Conversation, Message
from relax_core.data.messages import messages_in, read_messages, read_tools, with_system
from relax_core.data.record import Record, is_blank
from relax_core.data.turns import CHAT_KEYS, PROMPT_KEYS, find_prompt_key, prompt_keys, read_prompt, text_of, turn

Form = Literal["chat", "strings", "document"]
Draft = tuple[list[Message], Form]

SIDES = ("chosen", "rejected")
LABEL_KEYS = ("label", "labels")
SWITCHES = {"true": True, "1": True, "false": False, "0": False}


@dataclass(frozen=True)
class Example:
    conversations: tuple[Conversation, ...]
    label: Any
    place: str


def _chat(record: Record, key: str) -> Draft:
    return read_prompt(record, key)[0], "chat"


def _document(record: Record, key: str) -> Draft:
    return [turn("assistant", text_of(record, key))], "document"


def _exchange(record: Record, prompt_key: str, reply_key: str) -> Draft:
    prompt, bare = read_prompt(record, prompt_key)
    reply = record.require(reply_key, "data.label_key")
    # A reply to a string may well be JSON that looks like messages, and is then the text to learn.
    is_alpaca = prompt_key.lower() == "instruction"
    answers_text = isinstance(reply, str) and (bare or is_alpaca)
    if not answers_text and (listed := messages_in(record, reply_key)) is not None:
        return _unlearnt(prompt) + read_messages(listed, f"{record.place}, {reply_key}"), "chat"
    # Alpaca's history is learnt, as in LLaMA-Factory.
    context = prompt if is_alpaca else _unlearnt(prompt)
    return [*context, turn("assistant", text_of(record, reply_key))], "strings" if bare else "chat"


class Layout(NamedTuple):
    keys: tuple[str, ...]
    read: Callable[..., Draft]  # gets the record and the keys
    rank: int = 0  # The lowest that fits a row wins; a tie is ambiguous.


LAYOUTS = (
    *(Layout((key,), _chat) for key in CHAT_KEYS),
    Layout(("instruction", "output"), _exchange),
    Layout(("instruction", "response"), _exchange),
    Layout(("prompt", "completion"), _exchange),
    Layout(("prompt", "response"), _exchange),
    Layout(("question", "answer"), _exchange),
    Layout(("question", "response"), _exchange),
    Layout(("query", "response"), _exchange),
    Layout(("problem", "solution"), _exchange, 1),
    Layout(("prompt", "answer"), _exchange, 1),
    Layout(("prompt", "output"), _exchange, 1),
    Layout(("input", "output"), _exchange, 1),
    # verl keeps the worked answer, if it has one, beside the bare result.
    Layout(("prompt", "extra_info.answer"), _exchange, 2),
    Layout(("prompt", "reward_model.ground_truth"), _exchange, 3),
    Layout(("text",), _document, 4),
)


def read_demonstration(record: Record, data: DataConfig) -> Example:
    """One conversation with at least one reply to learn."""
    layout = _chosen_layout(record, data) or _found_layout(record, data.prompt_key)
    conversation = _conversation(record, data, *layout.read(record, *layout.keys))
    if not any(_is_reply(message) and message.get("learn", True) for message in conversation.messages):
        raise record.error("there is no reply to learn: every assistant message is missing, empty or has weight 0.")
    return Example((conversation,), None, record.place)


def read_pair(record: Record, data: DataConfig) -> Example:
    """The chosen conversation, then the rejected one. They differ in the last message, which alone is learnt."""
    if len(record.filled(SIDES)) < 2:
        raise record.error(f"a pair needs both chosen and rejected. {record.listing()}")
    conversations = []
    for side in SIDES:
        messages, form = _side(record, data, side)
        if not messages or not _is_reply(messages[-1]):
            raise record.error(f"{side} must end with an assistant message that is not empty.")
        reply = {key: value for key, value in messages[-1].items() if key != "learn"}
        conversations.append(_conversation(record, data, [*_unlearnt(messages[:-1]), reply], form))
    chosen, rejected = (conversation.messages for conversation in conversations)
    if chosen[:-1] != rejected[:-1]:
        raise record.error("chosen and rejected must differ only in their last message.")
    if chosen[-1] == rejected[-1]:
        raise record.error("chosen and rejected are identical.")
    return Example(tuple(conversations), None, record.place)


def read_labelled(record: Record, data: DataConfig) -> Example:
    """One conversation, and its label as the file has it."""
    keys = [data.label_key] if data.label_key else record.filled(LABEL_KEYS)
    if len(keys) != 1:
        cause = f"the label could be {' or '.join(keys)}" if keys else "found no label"
        raise record.error(f"{cause}. Set data.label_key. {record.listing()}")
    if is_blank(label := record.require(keys[0], "data.label_key")):
        raise record.error(f"the column {keys[0]!r} is empty.")
    key = data.prompt_key or find_prompt_key(record, ("text", "sentence", *PROMPT_KEYS))
    messages, bare = read_prompt(record, key)
    # Without its reply, a row such as KTO's would be labelled on the prompt alone.
    paired = [layout.keys[1] for layout in LAYOUTS if layout.rank <= 1 and layout.keys[:-1] == (key,)]
    filled = [] if data.prompt_key else record.filled(["completion", "response", *paired])
    replies = [name for name in filled if name != keys[0].lower()]
    draft: Draft = _exchange(record, key, replies[0]) if replies else (messages, "strings" if bare else "chat")
    return Example((_conversation(record, data, *draft),), label, record.place)


def _chosen_layout(record: Record, data: DataConfig) -> Layout | None:
    if not data.label_key:
        return None
    if data.prompt_key == data.label_key:
        record.require(data.label_key, "data.label_key")
        return Layout((data.label_key,), _document)
    return Layout((data.prompt_key or find_prompt_key(record), data.label_key), _exchange)


def _found_layout(record: Record, prompt_key: str | None) -> Layout:
    layouts = [layout for layout in LAYOUTS if prompt_key in (None, layout.keys[0])]
    fitting = [layout for layout in layouts if len(record.filled(layout.keys)) == len(layout.keys)]
    best = [layout for layout in fitting if layout.rank == min(other.rank for other in fitting)]
    if len(best) > 1:
        readings = " or as ".join(" + ".join(layout.keys) for layout in best)
        raise record.error(f"it could be read as {readings}. Choose with data.prompt_key and data.label_key.")
    # A row with an empty cell is broken, and must not pass as a lesser layout.
    broken = [layout for layout in layouts if all(map(record.has, layout.keys)) and layout not in fitting]
    if best and not any(layout.rank < best[0].rank for layout in broken):
        if not prompt_key:
            _require_no_stray_input(record, best[0])
        return best[0]
    if broken:
        empty = next(key for key in broken[0].keys if not record.filled([key]))
        raise record.error(f"the column {empty!r} is empty.")
    if prompt_key:
        record.require(prompt_key, "data.prompt_key")
        if messages_in(record, prompt_key):
            return Layout((prompt_key,), _chat)
    raise record.error(
        f"found no prompt with a reply. {record.listing()} Name the two with data.prompt_key and data.label_key."
    )


def _require_no_stray_input(record: Record, layout: Layout) -> None:
    """A reply that rests on a passage must not be learnt without it."""
    prompt_key = layout.keys[0]
    if layout.read is not _exchange or prompt_key == "instruction" or messages_in(record, prompt_key):
        return
    for key in record.filled(["input", "context"]):
        if isinstance(text := record.get(key), str) and text.strip() not in str(record.get(prompt_key)):
            raise record.error(
                f"reading it as {' + '.join(layout.keys)} would leave out its {key}. To train on that too, name the "
                "two columns instruction and output. To leave it out, set data.prompt_key and data.label_key."
            )


def _side(record: Record, data: DataConfig, side: str) -> Draft:
    listed = messages_in(record, side)
    messages = read_messages(listed or [], f"{record.place}, {side}")
    if messages and messages[0]["role"] != "assistant":
        return _chat(record, side)
    if listed is None and not data.prompt_key and not prompt_keys(record):
        # Both texts then hold the prompt, so they begin alike. If not, it is in a column that was not recognised.
        if len(record.columns) > 2 and len({text_of(record, name).split()[0] for name in SIDES}) > 1:
            find_prompt_key(record)
        return _document(record, side)
    prompt, bare = read_prompt(record, data.prompt_key or find_prompt_key(record))
    if listed is not None:
        return (prompt + messages if messages else []), "chat"
    return [*prompt, turn("assistant", text_of(record, side))], "strings" if bare else "chat"


def _conversation(record: Record, data: DataConfig, messages: list[Message], form: Form) -> Conversation:
    if form == "document":
        return Conversation(attach_media(messages, record), form=form)
    kwargs = data.template_kwargs | record.structure("chat_template_kwargs", dict, "an object")
    if not is_blank(thinking := record.get("enable_thinking")):
        if (switch := SWITCHES.get(str(thinking).lower().removesuffix(".0"))) is None:
            raise record.error(f"enable_thinking must be true or false, not {thinking!r:.80}.")
        kwargs["enable_thinking"] = switch
    messages = with_system(attach_media(messages, record), data.system_prompt)
    return Conversation(messages, read_tools(record), kwargs, form)


def _is_reply(message: Message) -> bool:
    said = (message.get(key) or None for key in ("content", "tool_calls", "reasoning_content"))
    return message["role"] == "assistant" and not all(map(is_blank, said))


def _unlearnt(messages: list[Message]) -> list[Message]:
    return [message | {"learn": False} if message["role"] == "assistant" else message for message in messages]
