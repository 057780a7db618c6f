"""The fixed texts that models are scored on. Thresholds and stored scores depend on them, so never change them.

In the dialogues each reply follows from the earlier messages, so a model that ignores its context scores badly even
if its English is fluent. Each dialogue fits in 128 tokens with most templates.
"""

from submission.prompts.prompt import Conversation, HistoryMessage

# Plain prose that any English language model finds likely. The perplexity is measured on it.
PERPLEXITY_TEXT = (
    "It rained for most of the morning, so we stayed inside and made a pot of tea. In the afternoon the sun came out, "
    "and the children wanted to go to the park. We walked down the street, past the school and the old church, and "
    "stopped at the shop to buy some bread. By the time we got home it was dark, and everyone was ready for dinner."
)

# A text to encode and decode, with all that a tokenizer may lose: case, digits, punctuation, a line break, a long word.
ROUND_TRIP_TEXT = "Mrs. Quimby said: \"It's 12,480 km - isn't it?\"\nYES, and unfathomably (!) far."


def _dialogue(bot: str, user: str, memory: str, *lines: str) -> Conversation:
    """Builds a chat that ends with a user message, since some templates render a final bot message differently."""
    turns = (
        HistoryMessage(sender=bot if number % 2 else user, message=line) for number, line in enumerate((*lines, "OK."))
    )
    return Conversation(memory=memory, prompt=None, chat_history=tuple(turns), bot_name=bot, user_name=user)


DIALOGUES = (
    _dialogue(
        "Clerk",
        "Guest",
        "The clerk works at a hotel.",
        "My name is Laura Bennett. I booked a double room for three nights.",
        "Welcome to the hotel, Laura Bennett. You booked a double room for three nights, is that right?",
        "Yes. What time is breakfast?",
        "Breakfast is served from seven to ten in the morning.",
    ),
    _dialogue(
        "Tutor",
        "Student",
        "The tutor answers questions.",
        "What is the capital of France?",
        "The capital of France is Paris.",
        "And of Italy?",
        "The capital of Italy is Rome.",
        "What are the days of the week?",
        "The days of the week are Monday, Tuesday, Wednesday, Thursday, Friday, Saturday and Sunday.",
    ),
    _dialogue(
        "Friend",
        "Sam",
        "A kind friend.",
        "I lost my dog Biscuit yesterday, near the old railway station.",
        "I'm so sorry to hear that you lost your dog. I hope you find Biscuit soon.",
        "What should I do?",
        "You should go back to the old railway station and ask if anyone has seen him.",
    ),
    _dialogue(
        "Waiter",
        "Customer",
        "The waiter takes orders.",
        "I would like the mushroom soup, a cheese sandwich and a glass of orange juice.",
        "The mushroom soup, a cheese sandwich and a glass of orange juice. Would you like anything else?",
        "No, thank you very much.",
        "You're welcome. Let me know if you need anything.",
    ),
)

# Two models' token probabilities are compared on these. They are ordinary prose that never repeats itself.
PASSAGES = (
    "A lighthouse keeper had to trim the wick every four hours, wind the clockwork that turned the lens, and note the "
    "weather in a log. Supplies came by boat when the sea allowed. Most stations were automated by the end of the "
    "twentieth century, and many of the cottages are now rented to visitors.",
    "To reverse a linked list in place, keep three pointers: the previous node, the current one and the next. At each "
    "step, save the next node, point the current one backwards, and advance. The loop takes linear time and constant "
    "memory, whereas the recursive version can overflow the stack.",
    "She pushed the door with her shoulder, since both hands were full. Nobody looked up. The innkeeper went on "
    'polishing a glass that was already clean, and the dog by the fire merely moved one ear. "I was told," she said, '
    '"that someone here knows the way across the marsh."',
    "Honestly, I'd skip the expensive model. Mine lasted two winters before the battery gave up, and support kept "
    "sending me the same useless form. My sister bought the cheap one, drops it about once a week, and it still works "
    "fine. Spend the difference on a decent case.",
    "Bread rises because yeast turns sugars into carbon dioxide, which is trapped by a network of gluten. Kneading "
    "strengthens that network, and salt slows the yeast down. A long, cool fermentation gives more flavour than a "
    "quick, warm one, which is why many bakers leave their dough overnight.",
    "The council voted seven to four on Tuesday to close the old bridge to cars from March. Shop owners on the east "
    "bank fear that they will lose customers, while cycling groups welcomed the decision. Engineers had warned that "
    "repairs would cost at least 3.2 million and take two years.",
)
