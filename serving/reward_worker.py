"""A child process that scores replies with a reward model for `slipway compare`, in JSON lines on stdin and stdout.

The first line names the model. Each later line holds a conversation and the replies to score.
"""

import json
import os
import sys
from typing import Any

from filelock import FileLock
from huggingface_hub import get_token
from xxhash import xxh3_128_hexdigest

from quantize.build import build
from serving.predictor.formatting import make_formatting
from storage.cache import cache_folder
from storage.source import open_source
from submission.errors import RefusedError
from submission.prompts.prompt import Conversation
from submission.spec import Formatter
from submission.unexpected_errors import to_slipway_error

_MAX_INPUT_TOKENS = 2048


class ReplyScorer:
    def __init__(self, source: str, revision: str, formatter: dict[str, Any] | None) -> None:
        """Builds and loads the reward model. Without a `formatter`, it uses the model's chat template if it has one."""
        commit = open_source(source, revision, get_token()).commit
        folder = cache_folder() / "judges" / xxh3_128_hexdigest(f"{source}@{commit}".encode())
        with FileLock(folder.with_suffix(".lock")):
            build(source, str(folder), revision=commit, role="reward", token=get_token())
        from serving.engines.reward import RewardModel

        chosen = Formatter.model_validate(formatter or {})
        self._model = RewardModel(folder, templates=chosen.templates)
        if formatter is None and self._model.tokenizer.chat_template:
            chosen = Formatter(chat_template=True)
        self._formatting = make_formatting(chosen, self._model.tokenizer)
        # A reply's leading space depends on the formatter that generated it, and must not affect the score.
        self._separator = "" if chosen.response_template[-1:].isspace() else " "

    def scores(self, conversation: dict[str, Any], replies: list[str]) -> list[float]:
        """Scores each reply. Equal replies are scored once, so their scores are identical."""
        texts = list(dict.fromkeys(reply.strip() for reply in replies))
        window = min(self._model.context or _MAX_INPUT_TOKENS, _MAX_INPUT_TOKENS)
        chat = Conversation.model_validate(conversation)
        prompts = self._formatting.reward_inputs(chat, [self._separator + text for text in texts], window)
        scores = dict(zip(texts, self._model.score([prompt.ids for prompt in prompts]), strict=True))
        return [scores[reply.strip()] for reply in replies]


def main() -> None:
    output, scorer = os.fdopen(os.dup(1), "w"), None
    os.dup2(2, 1)  # what libraries print must not end up among the JSON lines
    for line in sys.stdin:
        try:
            outcome: dict[str, Any] = {"scores": scorer.scores(**json.loads(line))} if scorer else {"scores": []}
            scorer = scorer or ReplyScorer(**json.loads(line))
        except Exception as cause:
            error = to_slipway_error(cause)
            outcome = {"error": str(error), "refused": isinstance(error, RefusedError)}
        print(json.dumps(outcome), file=output, flush=True)


if __name__ == "__main__":
    main()
