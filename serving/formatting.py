"""Either formatter, for one model: the five templates, or the model's own chat template."""

from collections.abc import Mapping
from typing import Any

from serving.errors import BrokenTemplateError
from serving.tokenizer import ModelTokenizer
from submission.chat.formatter import ChatFormatter
from submission.chat.sandbox import RejectionError, Template, TemplateError
from submission.chat.thoughts import Thoughts
from submission.errors import RefusedError
from submission.prompts.prompt import Conversation, Prompt, cut_from_left, ending_of, format_prompt, write_conversation
from submission.prompts.text import Text
from submission.spec import Formatter


class FiveTemplates:
    def __init__(self, formatter: Formatter, tokenizer: ModelTokenizer) -> None:
        self._formatter, self.tokenizer = formatter, tokenizer

    def prompt(self, conversation: Conversation, window: int, arguments: Mapping[str, Any]) -> Prompt:
        return format_prompt(conversation, self._formatter, self.tokenizer, window)

    def thoughts(self, prompt: Prompt, conversation: Conversation) -> Thoughts | None:
        """These templates say nothing of reasoning, so a reply is all that is generated."""
        return None

    def with_replies(self, conversation: Conversation, replies: list[str], window: int) -> list[Prompt]:
        """What a reward model reads of each."""
        text = write_conversation(conversation, self._formatter, window)
        return [cut_from_left(text + Text.typed(reply), self.tokenizer, window) for reply in replies]

    def close(self) -> None:
        """It holds nothing."""


class OwnTemplate:
    def __init__(self, formatter: Formatter, tokenizer: ModelTokenizer) -> None:
        if not tokenizer.chat_template:
            raise RefusedError("chat_template is set, but the artifact has none. Give the five templates instead.")
        try:
            self._template = Template(tokenizer.chat_template, tokenizer.named_tokens)
        except TemplateError as error:
            raise _explained(error) from None
        self._formatter = ChatFormatter(self._template, formatter.chat_template_kwargs, tokenizer.controls)
        self._thoughts = Thoughts.of(tokenizer.chat_template, tokenizer.added)
        # As in transformers, the template alone decides on a BOS.
        self.tokenizer = tokenizer.unframed()

    def prompt(self, conversation: Conversation, window: int, arguments: Mapping[str, Any]) -> Prompt:
        try:
            return self._formatter.prompt(conversation, self.tokenizer, window, arguments)
        except TemplateError as error:
            raise _explained(error) from None

    def thoughts(self, prompt: Prompt, conversation: Conversation) -> Thoughts | None:
        if ending_of(conversation) == "continued":
            return self._thoughts.within(conversation.chat_history[-1].message)
        return self._thoughts.after(prompt.text.string)

    def with_replies(self, conversation: Conversation, replies: list[str], window: int) -> list[Prompt]:
        try:
            texts = [self._formatter.with_reply(conversation, reply, window) for reply in replies]
        except TemplateError as error:
            raise _explained(error) from None
        return [cut_from_left(text, self.tokenizer, window) for text in texts]

    def close(self) -> None:
        self._template.close()


def formatting_for(formatter: Formatter, tokenizer: ModelTokenizer) -> FiveTemplates | OwnTemplate:
    return (OwnTemplate if formatter.chat_template else FiveTemplates)(formatter, tokenizer)


def _explained(error: TemplateError) -> Exception:
    if isinstance(error, RejectionError):
        return RefusedError(f"For these messages, the chat template {error}.")
    return BrokenTemplateError(f"The chat template {error}.")
