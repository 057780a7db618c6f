"""A channel's router beside Traefik, with the same members, in one run: `python -m benchmarks.router`.

The proxy has one core. The load generator, wrk, and the members share the other. A member is a stand-in that answers at
once, and 500 members are 500 ports of one such process.
"""

import json
import re
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import psutil
import requests

from benchmarks.common import hardware
from storage.folder_store import FolderStore
from targets.http_client import answers
from targets.tools import find_tool
from tests.support.member import Member
from tests.support.minio import free_port, wait_until
from tests.support.router import Router
from tests.support.traffic import traffic

PROXY_CORE, OTHER_CORE = ("taskset", "-c", "0"), ("taskset", "-c", "1")
PATH, SECONDS = "/v1/chat/completions", 10
_MESSAGES = [{"role": "user", "content": "What is a good way to spend a rainy afternoon? " * 8}] * 10
_SCRIPT = """
local body, number = [==[%s]==], 0
function request()
  number = number + 1
  return wrk.format("POST", nil, {["Content-Type"] = "application/json"}, (body:gsub("USER", number)))
end
function done(summary, latency)
  local e = summary.errors
  print("RESULT", summary.requests, e.connect + e.read + e.write + e.status + e.timeout, latency:percentile(50),
    latency:percentile(99), summary.duration)
end
"""


class Traefik:
    """A weighted service with health checks, retries and timeouts: the nearest that it comes to the router."""

    def __init__(self, folder, origins, shares):
        self.folder, self.origins, self.origin = folder, origins, f"http://127.0.0.1:{free_port()}"
        self.set_shares(shares)
        command = [
            find_tool("traefik", "traefik 3.7.*"),
            f"--entrypoints.web.address={self.origin.removeprefix('http://')}",
            f"--providers.file.directory={folder / 'traefik'}",
            "--providers.providersthrottleduration=50ms",
            "--global.checknewversion=false",
            "--global.sendanonymoususage=false",
        ]
        self.process = subprocess.Popen([*PROXY_CORE, *command], stdout=subprocess.DEVNULL)
        wait_until(lambda: answers(self.origin))

    def set_shares(self, shares):
        servers = [{"url": self.origins[name], "weight": round(100 * share)} for name, share in shares.items()]
        check = {"path": "/v1/models/prod", "interval": f"{max(2, len(shares) // 50)}s", "timeout": "1500ms"}
        http = {
            "routers": {"prod": {"rule": "PathPrefix(`/`)", "service": "prod", "middlewares": ["retry"]}},
            "middlewares": {"retry": {"retry": {"attempts": 2, "retryNonIdempotentMethod": True}}},
            "services": {"prod": {"loadBalancer": {"servers": servers, "healthCheck": check}}},
        }
        FolderStore(self.folder / "traefik").put("prod.yaml", json.dumps({"http": http}).encode())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()


def proxies(folder, origins, shares):
    yield "Slipway", Router(folder, origins, shares, *PROXY_CORE)
    yield "Traefik", Traefik(folder, origins, shares)


def load(folder, origin, connections):
    """Returns the requests a second, the number that failed, and p50 and p99 in ms. A reply may take 8 s."""
    (folder / "load.lua").write_text(_SCRIPT % json.dumps({"model": "prod", "user": "USER", "messages": _MESSAGES}))
    options = ["-t1", f"-c{connections}", f"-d{SECONDS}s", "--timeout=8s", "-s", folder / "load.lua", origin + PATH]
    text = subprocess.check_output([*OTHER_CORE, find_tool("wrk", "wrk", "openssl"), *options], text=True)
    count, failed, median, tail, duration = map(float, re.search(r"RESULT(.*)", text)[1].split())
    return 1e6 * count / duration, int(failed), median / 1000, tail / 1000


def speed(folder, count):
    with ExitStack() as stack:
        member = stack.enter_context(Member(*OTHER_CORE, ports=count))
        origins = {f"m{number}": origin for number, origin in enumerate(member.origins)}
        direct = load(folder, member.origin, 1)[2]
        for name, proxy in proxies(folder, origins, dict.fromkeys(origins, 100 / count)):
            with proxy:
                added = load(folder, proxy.origin, 1)[2] - direct
                rate, failed, _, tail = load(folder, proxy.origin, 64)
                memory = psutil.Process(proxy.process.pid).memory_info().rss / 2**20
            print(
                f"| {name} | {count} | {added:.2f} | {rate:,.0f} | {tail:.0f} | {failed} | {memory:.0f} |", flush=True
            )


def faults(folder):
    """Clients in Python count the failures, since wrk does not count a request that never ends."""
    for fault in ("a member is killed", "a member is frozen", "the shares change"):
        with Member(*OTHER_CORE) as first, Member(*OTHER_CORE) as second:
            origins, cells = {"a": first.origin, "b": second.origin}, []
            for _, proxy in proxies(folder, origins, {"a": 50, "b": 50}):
                with (
                    proxy,
                    traffic(partial(requests.post, proxy.origin + PATH, json={}, timeout=8), 32, "Called") as seen,
                ):
                    time.sleep(2)
                    for step in range(1, 21) if fault == "the shares change" else ():
                        proxy.set_shares({"a": 50 - 2 * step, "b": 50 + 2 * step})
                        time.sleep(0.2)
                    if fault != "the shares change":
                        first.process.send_signal(signal.SIGKILL if fault == "a member is killed" else signal.SIGSTOP)
                        time.sleep(6)
                cells.append(f"{sum(each not in ('', 'prod') for each in seen)} of {len(seen):,}")
                first.kill()
                first.start()
        print(f"| {fault} | {' | '.join(cells)} |", flush=True)


def main():
    print(f"{hardware()}. The targets are 1 ms and 2,000 requests a second, and no failure.\n")
    print("| proxy | members | ms added at p50 | a second | p99 then, ms | failed | MiB |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as name:
        for count in (2, 500):
            speed(Path(name), count)
        print("\n| failed requests | Slipway | Traefik |\n|---|---|---|")
        faults(Path(name))


if __name__ == "__main__":
    main()
