"""Matches an adapter's regular expressions against names. This runs as a script, with the standard library alone.

It reads one JSON job, and prints a line for each config key in it: the matches, or why a pattern is invalid. The kernel
kills the process when its CPU time is spent, which is the only way to stop a match in `re`.
"""

import json
import re
import signal
import sys
from collections import defaultdict
from collections.abc import Iterable

# The regular expression that PEFT builds from each key's patterns.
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
    """A lookup for patterns whose only special character is the dot. mergekit and EVA write one for each module."""

    def __init__(self, patterns: dict[int, str]) -> None:
        self._dots_by_length: dict[int, set[tuple[int, ...]]] = defaultdict(set)
        self._indices = {pattern: number for number, pattern in patterns.items()}
        for pattern in patterns.values():
            self._dots_by_length[len(pattern)].add(
                tuple(index for index, letter in enumerate(pattern) if letter == ".")
            )

    def matching(self, name: str) -> Iterable[int]:
        """Yields the indices of the patterns that match a suffix of the name. A dot matches any character."""
        for start in (0, *(index + 1 for index, letter in enumerate(name) if letter == ".")):
            for dots in self._dots_by_length.get(len(name) - start, ()):
                letters = list(name[start:])
                for index in dots:
                    letters[index] = "."
                if (number := self._indices.get("".join(letters))) is not None:
                    yield number


def _matches(key: str, patterns: list[str], names: list[str]) -> dict[str, int]:
    """Maps each matching name to the index of its first pattern, or for layers_pattern to its layer number."""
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
    for key, patterns in job["patterns"].items():
        try:
            answer: dict[str, int] | str = _matches(key, patterns, job["names"])
        except (re.error, OverflowError, RecursionError, MemoryError, IndexError, ValueError) as error:
            answer = str(getattr(error, "msg", error))
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
