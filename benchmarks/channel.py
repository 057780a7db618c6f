"""What a local channel adds to a request. `python -m benchmarks.channel`.

A tiny model answers one token, so that little else is in the time. The three ways are taken in turns.
"""

import json
import tempfile
import time
from http.client import HTTPConnection
from pathlib import Path
from statistics import median, quantiles
from urllib.parse import urlsplit

from benchmarks.quantizer import hardware
from tests.support.checkpoints import tiny_checkpoint
from tests.support.slipway import Slipway

REQUESTS, TARGET_MS = 1000, 2
_BODY = json.dumps({"instances": ["hello"], "parameters": {"max_tokens": 1, "best_of": 1}}).encode()


def timer(url):
    """Times a request on a kept connection, in milliseconds."""
    address = urlsplit(url)
    connection = HTTPConnection(address.netloc)

    def once():
        began = time.perf_counter()
        connection.request("POST", address.path, _BODY)
        response = connection.getresponse()
        assert response.read() and response.status == 200
        return 1000 * (time.perf_counter() - began)

    return once


def main():
    with tempfile.TemporaryDirectory() as folder, Slipway(folder) as slipway:
        source = tiny_checkpoint(Path(folder) / "source")
        files = [slipway.submission(source, name) for name in ("a_v1", "a_v2")]
        member, _, channel = slipway.json("up", *files, slipway.channel(a_v1=90, a_v2=10))
        predictor = next(slipway.home.stacks.glob("a_v1.*/route.upstream")).read_text() + urlsplit(member["url"]).path
        ways = {
            "the predictor itself": predictor,
            "the submission's `url`": member["url"],
            "the channel": channel["url"],
        }
        timers = {name: timer(url) for name, url in ways.items()}
        rounds = [{name: once() for name, once in timers.items()} for _ in range(REQUESTS)]
    times = {name: [each[name] for each in rounds] for name in ways}
    print(f"{hardware()}.\n\n| to | median, ms | p99, ms |\n|---|---|---|")
    for name, values in times.items():
        print(f"| {name} | {median(values):.2f} | {quantiles(values, n=100)[-1]:.2f} |")
    direct, own, shared = map(median, times.values())
    print(f"\nThe channel adds {shared - direct:.2f} ms, or {shared - own:.2f} to `url`; the target is {TARGET_MS}.")


if __name__ == "__main__":
    main()
