"""`python -m serving.judge`: a reward model for `slipway compare`. A line of JSON in, a line out.

The first line names the model, and each later one holds a conversation and replies to score.
"""

import json
import os
import sys
from typing import Any

from filelock import FileLock
from huggingface_hub import get_token
from xxhash import xxh3_128_hexdigest

from quantize.build import build
from serving.formatting import formatting_for
from storage.cache import cache_folder
from storage.source import open_source
from submission.errors import RefusedError
from submission.prompts.prompt import Conversation
from submission.spec import Formatter
from submission.unexpected_errors import as_error

_LONGEST_WINDOW = 2048


class Judge:
    def __init__(self, source: str, revision: str, formatter: dict[str, Any] | None) -> None:
        """Without a `formatter`, it takes the model's own template if there is one."""
        commit = open_source(source, revision, get_token()).commit
        folder = cache_folder() / "judges" / xxh3_128_hexdigest(f"{source}@{commit}".encode())
        with FileLock(folder.with_suffix(".lock")):
            build(source, str(folder), revision=commit, role="reward", token=get_token())
        from serving.reward import RewardModel

        chosen = Formatter.model_validate(formatter or {})
        self._model = RewardModel(folder, templates=chosen.templates)
        if formatter is None and self._model.tokenizer.chat_template:
            chosen = Formatter(chat_template=True)
        self._formatting = formatting_for(chosen, self._model.tokenizer)
        # Whether a reply starts with a space depends on its own formatter, and must not count.
        self._gap = "" if chosen.response_template[-1:].isspace() else " "

    def scores(self, conversation: dict[str, Any], replies: list[str]) -> list[float]:
        """Equal replies get the very same score."""
        texts = list(dict.fromkeys(reply.strip() for reply in replies))
        window = min(self._model.context or _LONGEST_WINDOW, _LONGEST_WINDOW)
        chat = Conversation.model_validate(conversation)
        prompts = self._formatting.with_replies(chat, [self._gap + text for text in texts], window)
        found = dict(zip(texts, self._model.score([prompt.ids for prompt in prompts]), strict=True))
        return [found[reply.strip()] for reply in replies]


def main() -> None:
    answers, judge = os.fdopen(os.dup(1), "w"), None
    os.dup2(2, 1)
    for line in sys.stdin:
        try:
            outcome: dict[str, Any] = {"scores": judge.scores(**json.loads(line))} if judge else {"scores": []}
            judge = judge or Judge(**json.loads(line))
        except Exception as cause:
            error = as_error(cause)
            outcome = {"error": str(error), "refused": isinstance(error, RefusedError)}
        print(json.dumps(outcome), file=answers, flush=True)


if __name__ == "__main__":
    main()
