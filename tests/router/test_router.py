"""The router as a process. Its members are stand-ins, which are killed and frozen for real."""

import signal
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import psutil
import pytest
import requests

from tests.support.member import Member
from tests.support.minio import wait_until
from tests.support.router import Router
from tests.support.traffic import traffic

pytestmark = pytest.mark.heavy
WHO, USER = "X-Slipway-Submission", "X-Slipway-User"
SHARES = {"a_v1": 60, "b_v1": 40, "zero_v1": 0}


@pytest.fixture(scope="module")
def processes():
    with ExitStack() as stack:
        yield {name: stack.enter_context(Member()) for name in SHARES}


@pytest.fixture
def members(processes):
    yield processes
    for member in processes.values():
        member.process.send_signal(signal.SIGCONT)
        if member.process.poll() is not None:
            member.start()
        tell(member, status=200, ready=200, seconds=0, every=1, count=0)


@pytest.fixture
def router(tmp_path, members):
    with Router(tmp_path, {name: each.origin for name, each in members.items()}, SHARES, max_body_bytes=2**20) as made:
        yield made
        assert "Traceback" not in made.log


def tell(member, **settings):
    return requests.get(f"{member.origin}/set", params=settings, timeout=60).json()


def assignment(router, users=300):
    with requests.Session() as session:
        return [router.ask(session, {"user": f"user {number}"}).headers[WHO] for number in range(users)]


def user_of(router, member):
    return f"user {assignment(router, 20).index(member)}"


def test_shares_decide_and_a_member_with_none_answers_only_by_name(router):
    with requests.Session() as session:
        counts = Counter(router.ask(session, **{WHO: "gone_v1"}).headers[WHO] for _ in range(500))
    assert counts.keys() == {"a_v1", "b_v1"} and 245 < counts["a_v1"] < 355
    for spelling in ("zero_v1", "zero-v1", "ZERO_V1"):
        by_path = requests.post(f"{router.origin}/v1/models/{spelling}:predict", json={}, headers={WHO: "a_v1"})
        for reply, called in (
            (router.ask(**{WHO: spelling}), "prod"),
            (requests.post(f"{router.origin}/v1/chat/completions", json={"model": spelling}), spelling),
            (by_path, spelling),
        ):
            assert (reply.headers[WHO], reply.headers["Called"]) == ("zero_v1", called)


def test_a_user_has_one_member_on_every_replica_and_moves_only_if_it_must(router, tmp_path):
    before = assignment(router)
    assert [router.ask(**{USER: f"user {number}"}).headers[WHO] for number in range(30)] == before[:30]
    assert (
        len({router.ask(fields={"user": "zoë"}).headers[WHO], router.ask(**{USER: "zoë".encode()}).headers[WHO]}) == 1
    )
    (tmp_path / "second").mkdir()
    with Router(tmp_path / "second", router.origins, SHARES) as second:
        assert assignment(second) == before
    router.set_shares({"a_v1": 34.5, "b_v1": 40, "zero_v1": 25.5})
    assert {move for move in zip(before, assignment(router), strict=True) if len(set(move)) > 1} == {
        ("a_v1", "zero_v1")
    }
    router.set_shares(SHARES)
    assert assignment(router) == before


@pytest.mark.parametrize(
    "body", [b"", b"[1]", b"{", b'{"user": {}, "model": 3}', b'{"model": "a\\n"}', b"[" * 9999, b"\xff"]
)
def test_a_body_that_cannot_be_read_is_left_to_the_member(router, body):
    assert requests.post(f"{router.origin}/v1/completions", data=body).headers["Called"] == "prod"


def test_a_request_passes_unchanged_and_carries_nothing_of_another(router):
    headers = {"Authorization": "Bearer key", "X-Slipway-Channel": "forged", "Accept-Encoding": None}
    for body in ("é" * 300_000, iter([b"in ", b"chunks"])):
        echo = requests.post(
            f"{router.origin}/echo?a=%2F", data=body.encode() if isinstance(body, str) else body, headers=headers
        ).json()
        assert (echo["target"], echo["body"]) == ("/echo?a=%2F", body if isinstance(body, str) else "in chunks")
        assert (echo["headers"]["Authorization"], echo["headers"]["X-Slipway-Channel"]) == ("Bearer key", "prod")
        assert not echo["headers"].keys() & {"Cookie", "Content-Type"}


def test_odd_headers_take_no_member_out(router):
    assert router.ask(**{USER: b"zo\xeb \xff"}).ok and requests.head(router.url).ok
    assert router.ask(**{f"Large-{number}": "x" * 8000 for number in range(9)}).status_code == 431
    assert "is out" not in router.log


def test_a_body_past_the_limit_is_refused_in_the_routes_own_format(router):
    reply = requests.post(f"{router.origin}/v1/chat/completions", data=iter([b" " * 2**20, b" "]))
    assert (reply.status_code, reply.json()["error"]["type"]) == (413, "invalid_request_error")
    assert "1,048,576 bytes" in requests.post(router.url, data=b" " * (2**20 + 1)).json()["error"]


@pytest.mark.parametrize(
    ("fault", "problem"), [(signal.SIGKILL, "cannot be reached"), (signal.SIGSTOP, "does not answer")]
)
def test_no_request_fails_when_a_member_is_killed_or_frozen_and_its_users_return(router, members, fault, problem):
    before = assignment(router, 40)
    tell(members["a_v1"], seconds=0.2)
    with traffic(router.ask, clients=30, header=WHO) as answers:
        wait_until(lambda: answers.count("a_v1") > 20)
        members["a_v1"].process.send_signal(fault)
        wait_until(lambda: router.counts("a_v1").problem == problem)
        assert set(assignment(router, 40)) == {"b_v1"} and requests.get(router.url.removesuffix(":predict")).ok
    assert set(answers) == {"a_v1", "b_v1"}
    members["a_v1"].kill()
    members["a_v1"].start()
    wait_until(lambda: not router.counts("a_v1").problem)
    assert assignment(router, 40) == before and "a_v1 is out" in router.log and "a_v1 is back" in router.log


def test_a_slow_member_is_not_taken_for_hung(router, members):
    user = user_of(router, "a_v1")
    tell(members["a_v1"], seconds=5)
    assert router.ask(**{USER: user}).headers[WHO] == "a_v1" and "is out" not in router.log


def test_the_waiting_requests_of_a_member_that_is_not_ready_move(router, members):
    user = user_of(router, "a_v1")
    tell(members["a_v1"], seconds=600, ready=503)
    for path in (router.state.path, "/late-error"):  # a stream's headers are not yet a byte
        assert requests.post(router.origin + path, headers={USER: user}, timeout=60).headers[WHO] == "b_v1"
        tell(members["a_v1"], ready=200)
        wait_until(lambda: not router.counts("a_v1").problem)
        tell(members["a_v1"], ready=503)


def test_a_request_that_named_its_member_stays_and_any_other_is_retried_once(router, members):
    for member in members.values():
        tell(member, status=500)
    assert (router.ask(**{WHO: "a_v1"}).status_code, tell(members["b_v1"])["count"]) == (500, 0)
    assert router.ask().status_code == 500
    assert [tell(member)["count"] for member in members.values()] == [2, 1, 0]
    members["a_v1"].kill()
    reply = router.ask(**{WHO: "a_v1"})
    assert (reply.status_code, reply.headers[WHO]) == (502, "a_v1") and "a_v1 cannot be reached" in reply.text


def test_a_member_that_fails_its_requests_is_taken_out_though_it_is_ready(router, members):
    tell(members["a_v1"], status=500)
    assert set(assignment(router, 100)) == {"b_v1"}
    assert "a_v1 is out: it fails its requests" in router.log and tell(members["a_v1"], status=200)["count"] < 15
    wait_until(lambda: "a_v1" in assignment(router, 20))


@pytest.mark.parametrize(("status", "most_retries"), [(429, 0), (503, 20 + 400 // 10)])
def test_overload_does_not_spread(router, members, status, most_retries):
    user = user_of(router, "a_v1")
    tell(members["a_v1"], status=status, every=2)
    tell(members["b_v1"], count=0)
    with requests.Session() as session:
        statuses = Counter(router.ask(session, **{USER: user}).status_code for _ in range(400))
    retries = tell(members["b_v1"])["count"]
    assert most_retries - 2 <= retries <= most_retries and statuses == {200: 200 + retries, status: 200 - retries}


def test_while_every_member_is_out_they_are_still_tried(router, members):
    for member in members.values():
        tell(member, ready=503)
    wait_until(lambda: router.counts("a_v1").problem and router.counts("b_v1").problem)
    assert router.ask().ok


def test_a_stream_passes_as_it_comes_and_one_that_breaks_does_not_look_complete(router, members):
    def begin():
        lines = requests.post(f"{router.origin}/stream", headers={WHO: "a_v1"}, stream=True, timeout=60).iter_lines(
            None
        )
        assert next(lines) == b"data: first"
        return lines

    lines = begin()
    tell(members["a_v1"], release=1)
    assert b"data: last" in list(lines)
    tell(members["a_v1"])
    lines = begin()
    members["a_v1"].kill()
    with pytest.raises(requests.exceptions.ChunkedEncodingError):
        list(lines)
    assert router.counts("a_v1").real.statuses == {200: 1, 502: 1}


def test_it_counts_real_requests_apart_from_slipways_and_logs_them(router, members):
    for _ in range(3):
        router.ask(**{WHO: "a_v1"})
    router.ask(**{WHO: "a_v1", "X-Slipway-Synthetic": "1"})
    requests.get(router.url.removesuffix(":predict"), headers={WHO: "a_v1"})
    assert "error" in requests.post(f"{router.origin}/late-error", headers={WHO: "a_v1"}).text
    router.set_shares({"a_v1": 100})
    counts = router.counts("a_v1")
    assert (counts.real.statuses, counts.synthetic) == ({200: 3, 502: 1}, 1)
    assert counts.real.latency_buckets[float("inf")] == 3 and counts.real.percentile_bound(90) <= 120
    router.process.terminate()
    assert router.process.wait() == 0 and "a_v1 had 4 real requests: 3 with 200, 1 with 502" in router.log


def test_a_stopping_replica_finishes_its_requests(router, members):
    tell(members["a_v1"], seconds=2)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(router.ask, **{WHO: "a_v1"})
        wait_until(lambda: tell(members["a_v1"])["count"])
        router.process.terminate()
        assert reply.result().ok and reply.result().headers["Connection"] == "close"


@pytest.mark.parametrize("content", [b"", b"{}", b'{"channel": "prod", "mark": "", "members": {}}'])
def test_a_damaged_table_leaves_the_last_in_force(router, content):
    (router.folder / "table").write_bytes(content)
    wait_until(lambda: "cannot be read" in router.log)
    assert router.ask().ok
    router.set_shares({"zero_v1": 100})
    assert router.ask().headers[WHO] == "zero_v1"


def test_clients_that_do_not_read_cost_bounded_memory(router):
    process, address = psutil.Process(router.process.pid), urlsplit(router.origin)
    before, clients = process.memory_info().rss, []
    with ExitStack() as stack:
        for _ in range(200):
            clients.append(client := stack.enter_context(socket.socket()))
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            client.connect((address.hostname, address.port))
            client.sendall(f"POST /flood HTTP/1.1\r\nHost: x\r\n{WHO}: a_v1\r\nContent-Length: 0\r\n\r\n".encode())
        wait_until(lambda: router.counts("a_v1").real.statuses[499] >= 200 - 128)
        assert router.ask().ok and process.memory_info().rss - before < 128 * 2**20
