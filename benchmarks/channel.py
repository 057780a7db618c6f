"""The latency that a local channel adds to a request: `python -m benchmarks.channel`.

A tiny model generates one token, so that routing dominates the time. The three URLs are timed in rotation.
"""

import json
import tempfile
import time
from http.client import HTTPConnection
from pathlib import Path
from statistics import median, quantiles
from urllib.parse import urlsplit

from benchmarks.common import hardware
from tests.support.checkpoints import tiny_checkpoint
from tests.support.slipway import Slipway

REQUESTS, TARGET_MS = 1000, 2
_BODY = json.dumps({"instances": ["hello"], "parameters": {"max_tokens": 1, "best_of": 1}}).encode()


def request_timer(url):
    """Returns a function that times one request on a kept-alive connection, in milliseconds."""
    address = urlsplit(url)
    connection = HTTPConnection(address.netloc)

    def time_request():
        began = time.perf_counter()
        connection.request("POST", address.path, _BODY)
        response = connection.getresponse()
        assert response.read() and response.status == 200
        return 1000 * (time.perf_counter() - began)

    return time_request


def main():
    with tempfile.TemporaryDirectory() as folder, Slipway(folder) as slipway:
        source = tiny_checkpoint(Path(folder) / "source")
        files = [slipway.submission(source, name) for name in ("a_v1", "a_v2")]
        member, _, channel = slipway.json("up", *files, slipway.channel(a_v1=90, a_v2=10))
        predictor = next(slipway.home.stacks.glob("a_v1.*/route.upstream")).read_text() + urlsplit(member["url"]).path
        urls = {
            "the predictor itself": predictor,
            "the submission's `url`": member["url"],
            "the channel": channel["url"],
        }
        timers = {name: request_timer(url) for name, url in urls.items()}
        rounds = [{name: time_request() for name, time_request in timers.items()} for _ in range(REQUESTS)]
    times = {name: [each[name] for each in rounds] for name in urls}
    print(f"{hardware()}.\n\n| to | median, ms | p99, ms |\n|---|---|---|")
    for name, values in times.items():
        print(f"| {name} | {median(values):.2f} | {quantiles(values, n=100)[-1]:.2f} |")
    direct, own, shared = map(median, times.values())
    print(f"\nThe channel adds {shared - direct:.2f} ms, or {shared - own:.2f} to `url`; the target is {TARGET_MS}.")


if __name__ == "__main__":
    main()
