"""Matches an adapter's regular expressions against names. This runs as a script, with the standard library alone.

It reads one JSON document, and prints a line for each of its questions: the matches, or why a pattern is invalid.
The kernel ends it when its processor time is spent, which is the only way to stop a match in `re`.
"""

import json
import re
import signal
import sys
from collections import defaultdict
from collections.abc import Iterable

# What PEFT puts around the patterns of each key.
_TEMPLATES = {
    "target_modules": "%s",
    "exclude_modules": "%s",
    "modules_to_save": r"(^|.*\.)%s($|\..*)",
    "layers_pattern": r"(?:^|.*?\.)%s\.(?P<idx>\d+)\.",
    "rank_pattern": r"(.*\.)?(%s)$",
    "alpha_pattern": r"(.*\.)?(%s)$",
}
_PLAIN = re.compile(r"[\w.]+")


class _PlainPatterns:
    """Finds the patterns that have no special character but dots by lookup. mergekit and EVA write one per module."""

    def __init__(self, patterns: dict[int, str]) -> None:
        self._dots: dict[int, set[tuple[int, ...]]] = defaultdict(set)
        self._numbers = {pattern: number for number, pattern in patterns.items()}
        for pattern in patterns.values():
            self._dots[len(pattern)].add(tuple(place for place, letter in enumerate(pattern) if letter == "."))

    def matching(self, name: str) -> Iterable[int]:
        for start in (0, *(place + 1 for place, letter in enumerate(name) if letter == ".")):
            for dots in self._dots.get(len(name) - start, ()):
                letters = list(name[start:])
                for place in dots:
                    letters[place] = "."
                if (number := self._numbers.get("".join(letters))) is not None:
                    yield number


def _matches(key: str, patterns: list[str], names: list[str]) -> dict[str, int]:
    """For each name that matches, the number of the first such pattern; under layers_pattern, that of its layer."""
    is_map, template = key in ("rank_pattern", "alpha_pattern"), _TEMPLATES[key]
    plain = {number: pattern for number, pattern in enumerate(patterns) if is_map and _PLAIN.fullmatch(pattern)}
    others = {number: re.compile(template % each) for number, each in enumerate(patterns) if number not in plain}
    lookup, found = _PlainPatterns(plain), {}
    for name in names:
        numbers = list(lookup.matching(name)) if plain else []
        for number, pattern in others.items():
            if match := pattern.fullmatch(name) if template == "%s" else pattern.match(name):
                numbers.append(int(match["idx"] or -1) if key == "layers_pattern" else number)
                break
        if numbers:
            found[name] = min(numbers)
    return found


def main() -> None:
    job = json.load(sys.stdin)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    signal.setitimer(signal.ITIMER_PROF, job["seconds"])
    for key, patterns in job["questions"].items():
        try:
            answer: dict[str, int] | str = _matches(key, patterns, job["names"])
        except (re.error, OverflowError, RecursionError, MemoryError, IndexError, ValueError) as error:
            answer = str(getattr(error, "msg", error))
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
