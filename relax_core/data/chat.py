"""From a conversation to text, to a prompt's ids and to samples. Errors do not name the row: callers add that."""

import numpy as np
from transformers import PreTrainedTokenizerBase

from relax_core.data.conversation import Conversation
from relax_core.data.templating.plain import Plain, raw_texts
from relax_core.data.templating.template import ChatTemplate
from relax_core.data.templating.tokens import QUOTE, missing_bos, token_ids
from relax_core.interfaces.dialect import LossMaskDialect
from relax_core.samples import Ids, Sample


def is_templated(tokenizer: PreTrainedTokenizerBase, conversation: Conversation, *, chat_template: bool) -> bool:
    """Whether the row goes through the chat template, given data.chat_template."""
    if conversation.form == "strings":
        return chat_template and bool(tokenizer.chat_template)
    return conversation.form == "chat"


def render(tokenizer: PreTrainedTokenizerBase, conversation: Conversation, *, open_reply: bool = False) -> str:
    """The chat template's text. `open_reply` starts a reply, or leaves a final one unfinished.

    The text does not show which delimiters a message only quotes, so take ids from the functions below.
    """
    template = ChatTemplate.of(tokenizer, conversation.tools)
    return template.render(conversation, open_reply=open_reply).text.replace(QUOTE, "")


def prompt_ids(tokenizer: PreTrainedTokenizerBase, conversation: Conversation, *, templated: bool) -> Ids:
    """What a sampler or a classifier is given. Each media part is the template's one placeholder."""
    if templated:
        chat = ChatTemplate.of(tokenizer, conversation.tools).render(conversation, open_reply=True)
        return np.array(token_ids(tokenizer, chat.text), np.int32)
    ids = token_ids(tokenizer, "".join(raw_texts(conversation)))
    return np.array(missing_bos(tokenizer, ids) + ids, np.int32)


def encode_conversation(
    dialect: LossMaskDialect | None,
    tokenizer: PreTrainedTokenizerBase,
    conversation: Conversation,
    *,
    chat_template: bool,
) -> list[Sample]:
    """The row's samples, by the job's dialect or else as plain text. There are none if no reply is to be trained."""
    dialect = dialect or Plain()
    if not is_templated(tokenizer, conversation, chat_template=chat_template):
        dialect = Plain(dialect.last_turn_only, dialect.ignore_empty_think)
    return dialect.encode(tokenizer, conversation)
