"""The two ways to turn a conversation into a prompt: a submission's format strings, or the model's chat template."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from serving.errors import BrokenTemplateError
from serving.tokenizer import ModelTokenizer
from submission.chat.formatter import ChatFormatter
from submission.chat.reasoning import ReasoningParser
from submission.chat.sandbox import RenderError, SandboxedTemplate, TemplateError
from submission.errors import RefusedError
from submission.prompts.prompt import (
    Conversation,
    Prompt,
    format_conversation,
    format_prompt,
    prompt_ending,
    truncate_left,
)
from submission.prompts.tagged_text import TaggedText
from submission.spec import Formatter


class FormatStringFormatting:
    """Formats with the submission's five templates: memory, prompt, bot, user and response."""

    def __init__(self, formatter: Formatter, tokenizer: ModelTokenizer) -> None:
        self._formatter, self.tokenizer = formatter, tokenizer

    def prompt(self, conversation: Conversation, window: int, arguments: Mapping[str, Any]) -> Prompt:
        return format_prompt(conversation, self._formatter, self.tokenizer, window)

    def reasoning_parser(self, prompt: Prompt, conversation: Conversation) -> ReasoningParser | None:
        return None  # these templates have no reasoning markers, so all generated text is the reply

    def reward_inputs(self, conversation: Conversation, replies: list[str], window: int) -> list[Prompt]:
        """Returns the reward model's input for each reply: the conversation followed by that reply."""
        text = format_conversation(conversation, self._formatter, window)
        return [truncate_left(text + TaggedText.untrusted(reply), self.tokenizer, window) for reply in replies]

    def close(self) -> None:
        """Does nothing, since there is no sandbox process to stop."""


class ChatTemplateFormatting:
    """Formats with the model's own Jinja chat template, which runs in a sandbox process."""

    def __init__(self, formatter: Formatter, tokenizer: ModelTokenizer) -> None:
        if not tokenizer.chat_template:
            raise RefusedError("chat_template is set, but the artifact has none. Give the five templates instead.")
        with _explain_template_errors():
            self._template = SandboxedTemplate(tokenizer.chat_template, tokenizer.named_tokens)
        self._formatter = ChatFormatter(self._template, formatter.chat_template_kwargs, tokenizer.controls)
        self._reasoning = ReasoningParser.from_template(tokenizer.chat_template, tokenizer.added_tokens)
        # As in transformers, the template alone decides on a BOS.
        self.tokenizer = tokenizer.without_special_tokens()

    def prompt(self, conversation: Conversation, window: int, arguments: Mapping[str, Any]) -> Prompt:
        with _explain_template_errors():
            return self._formatter.prompt(conversation, self.tokenizer, window, arguments)

    def reasoning_parser(self, prompt: Prompt, conversation: Conversation) -> ReasoningParser | None:
        if prompt_ending(conversation) == "continued":
            return self._reasoning.for_continuation(conversation.chat_history[-1].message)
        return self._reasoning.for_prompt(prompt.text.string)

    def reward_inputs(self, conversation: Conversation, replies: list[str], window: int) -> list[Prompt]:
        with _explain_template_errors():
            texts = [self._formatter.with_reply(conversation, reply, window) for reply in replies]
        return [truncate_left(text, self.tokenizer, window) for text in texts]

    def close(self) -> None:
        self._template.close()


Formatting = FormatStringFormatting | ChatTemplateFormatting


def make_formatting(formatter: Formatter, tokenizer: ModelTokenizer) -> Formatting:
    return (ChatTemplateFormatting if formatter.chat_template else FormatStringFormatting)(formatter, tokenizer)


@contextmanager
def _explain_template_errors() -> Iterator[None]:
    try:
        yield
    except RenderError as error:
        raise RefusedError(f"For these messages, the chat template {error}.") from None
    except TemplateError as error:
        raise BrokenTemplateError(f"The chat template {error}.") from None
