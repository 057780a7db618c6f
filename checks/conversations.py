"""The conversations that the stress check and comparisons send: short chats, and chats of the maximum length."""

import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Any

from submission.prompts.prompt import Conversation, HistoryMessage

_USER = "Visitor"
# Each scene has the bot's name, the memory (its persona), the prompt (the setting) and the user's last message.
_SCENES = (
    (
        "Innkeeper",
        "The innkeeper runs a small inn on a mountain road, and is warm, talkative and proud of the cooking.",
        "A visitor comes in out of the snow.",
        "Good evening! What is there to eat tonight?",
    ),
    (
        "Librarian",
        "The librarian has read nearly every book in the building and likes to match each reader with the right one.",
        "It is a quiet afternoon in the town library.",
        "I have a long train journey tomorrow. What should I read?",
    ),
    (
        "Captain",
        "The captain has sailed a cargo ship for thirty years, speaks plainly and never trusts a calm sky.",
        "The ship is two days out of port.",
        "Those clouds look dark. What do we do if a storm comes?",
    ),
    (
        "Gardener",
        "The gardener is patient and practical, and explains things with examples from the vegetable beds.",
        "They are standing in a greenhouse in early spring.",
        "The leaves of my tomato plants are turning yellow. Why?",
    ),
    (
        "Astronomer",
        "The astronomer works nights at a hilltop observatory and gets excited about almost any question.",
        "The dome is open and the sky is clear.",
        "What is the most surprising thing you have seen up there?",
    ),
    (
        "Detective",
        "The detective notices small things, thinks aloud and enjoys a puzzle more than its solution.",
        "A painting has vanished from a locked room.",
        "The window was shut from the inside. Where do we start?",
    ),
    (
        "Robot",
        "The robot looks after a research station on the moon. It is polite, curious and a little too literal.",
        "A supply ship has just landed.",
        "How do you spend your days when nobody is here?",
    ),
)
# Small talk that suits any scene, in any order.
_SMALL_TALK = (
    ("How long have you been doing this?", "Longer than I ever planned. I came for one season and never left."),
    ("Do you ever get tired of it?", "On some mornings, yes. Then something unexpected happens and I forget to be."),
    ("What was your first day like?", "I got lost twice, broke something expensive and went to bed very happy."),
    ("I took the long way here, along the river.", "That is the better road. Was the old bridge still standing?"),
    ("Who taught you all this?", "A neighbour, mostly, who never explained anything and made me watch instead."),
    ("What do you do on a day off?", "I walk until I am hungry, eat whatever I find, and walk back more slowly."),
    ("I am not sure I made the right choice.", "Few people are. Give it a month, and see what you miss and what not."),
    ("Is it always this quiet?", "Not at all. You should have seen last week, when everything happened at once."),
    ("Tell me something that few people know.", "Most of the job is waiting. The skill lies in knowing what for."),
    ("I brought some apples from the market.", "How kind! Put them by the window, and we will share them later."),
    ("What is the worst mistake you have made?", "I once ignored a small noise for a week. It became a large one."),
    ("Where would you go if you could go anywhere?", "Somewhere with a beach, no clocks and a very good bakery."),
    ("My family thinks I travel too much.", "Write to them more often. People mind distance less than silence."),
)
# How many words of small talk precede the last message, used in rotation. None fills max_input_tokens.
_SMALL_TALK_WORDS = (0, None, 50, 150)
# The number of conversations after which each scene has been combined with each length.
BUILT_IN_COUNT = len(_SCENES) * len(_SMALL_TALK_WORDS)


def cycle_conversations(
    custom: Sequence[Conversation] | None, max_input_tokens: int, seed: int | None = None
) -> Iterator[Conversation]:
    """Cycles through `custom`, or else the built-in chats, forever. Each gets a unique tag, from a random start."""
    rng = random.Random(seed)
    first_tag = rng.randrange(10**6)
    for index in itertools.count():
        conversation = custom[index % len(custom)] if custom else _built_in_conversation(index, max_input_tokens, rng)
        # Reversed, so that the very first digit differs from one request to the next.
        yield _with_tag(conversation, f"{first_tag + index:06d}"[::-1])


def to_openai_request(conversation: Conversation) -> dict[str, Any]:
    """Returns the conversation as the body of an OpenAI chat completion request."""
    system = "\n".join(filter(None, (conversation.memory, conversation.prompt)))
    messages = [
        {"role": "assistant" if turn.sender == conversation.bot_name else "user", "content": turn.message}
        for turn in conversation.chat_history
    ] or [{"role": "user", "content": ""}]
    names = conversation.model_dump(include={"bot_name", "user_name"})
    return {"messages": [{"role": "system", "content": system}] * bool(system) + messages, **names}


def _built_in_conversation(index: int, max_input_tokens: int, rng: random.Random) -> Conversation:
    bot, memory, prompt, question = _SCENES[index % len(_SCENES)]
    length = _SMALL_TALK_WORDS[index % len(_SMALL_TALK_WORDS)]
    # A word is at least one token, so this many are too long, and the predictor cuts them to fit.
    words = max_input_tokens if length is None else length
    turns: list[HistoryMessage] = []
    while words > 0:
        for asked, answered in rng.sample(_SMALL_TALK, len(_SMALL_TALK)):
            if words > 0:
                turns += [HistoryMessage(sender=_USER, message=asked), HistoryMessage(sender=bot, message=answered)]
                words -= len(asked.split()) + len(answered.split())
    history = (*turns, HistoryMessage(sender=_USER, message=question))
    return Conversation(memory=memory, prompt=prompt, chat_history=history, bot_name=bot, user_name=_USER)


def _with_tag(conversation: Conversation, tag: str) -> Conversation:
    """Prefixes the tag to defeat prefix caching. A template may omit the memory, so the prompt is tagged too."""
    label = f"(Chat {tag})"
    texts = {"memory": conversation.memory, "prompt": conversation.prompt}
    changes = {key: f"{label} {text}" for key, text in texts.items() if text is not None}
    return conversation.model_copy(update=changes)
