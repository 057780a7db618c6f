"""The lease protocol on a real MinIO: stacks deploy, destroy and die in any order, one S3 request at a time."""

import subprocess
import threading
import time
import uuid
from functools import partial, wraps

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from stack_state.site import Site
from storage.s3 import S3Store
from storage.store import open_store
from submission.errors import BusyError, SlipwayError
from submission.platform import Platform
from targets import locks, shared_resources
from targets.leases import lease, ledger
from targets.leases.artifacts import SharedArtifact
from targets.leases.ledger import LEDGER_KEY, Ledger
from targets.reporter import SILENT
from tests.support.s3_proxy import running_s3_proxy

DIGESTS = ("a" * 24, "b" * 24)
FILES = ("first", "second")
STACKS = st.sampled_from(["x_v1", "y_v1", "z_v1"])


@pytest.fixture
def make_site(minio, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", minio.access_key)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", minio.secret_key)

    def make(bucket, name, endpoint=minio.endpoint):
        platform = Platform(s3={"endpoint": endpoint}, models_bucket=bucket, rewards_bucket=bucket)
        return Site.for_stack(platform, name, "backend")

    return make


def write_files(artifact, _reporter=None):
    for name in FILES:
        artifact.store.put(name, name.encode())


class Killed(BaseException):
    pass


class Command(threading.Thread):
    """An `up` or a `destroy` that waits for its turn before each request. A real process stands for its own."""

    def __init__(self, work):
        super().__init__(daemon=True)
        self.work, self.process = work, subprocess.Popen(["sleep", "600"])
        self.is_killed, self.error, self.is_building = False, None, None
        self._turn, self._waiting = threading.Semaphore(0), threading.Semaphore(0)
        self.is_done = False
        self.start()
        self._waiting.acquire()

    def run(self):
        try:
            self.work()
        except Killed:
            pass
        except Exception as error:
            self.error = error
        self.is_done, self.is_building = True, None
        self.process.kill()
        self.process.wait()
        self._waiting.release()

    def wait_for_turn(self):
        if not self.is_killed:
            self._waiting.release()
            self._turn.acquire()
        if self.is_killed:
            raise Killed

    def step(self):
        if not self.is_done:
            self._turn.release()
            self._waiting.acquire()
        if self.error:
            raise self.error

    def kill(self):
        self.is_killed = True
        self.step()


def in_turn(function):
    @wraps(function)
    def wrapped(*arguments, **options):
        if isinstance(command := threading.current_thread(), Command):
            command.wait_for_turn()
        return function(*arguments, **options)

    return wrapped


def own_lock(**fields):
    return locks.Lock(**fields, pid=threading.current_thread().process.pid)


class Stacks(RuleBasedStateMachine):
    def __init__(self, minio, make_site):
        super().__init__()
        self.bucket = open_store(f"s3://leases-{uuid.uuid4().hex[:12]}", minio)
        self.bucket.ensure_bucket()
        self.site = partial(make_site, self.bucket.bucket)
        self.commands, self.in_use = {}, set()

    def start(self, name, work):
        if name not in self.commands or self.commands[name].is_done:
            self.commands[name] = Command(work)

    @rule(name=STACKS, digest=st.sampled_from(DIGESTS[:1] * 3 + DIGESTS[1:]), steps=st.integers(0, 30))
    def up(self, name, digest, steps):
        artifact = SharedArtifact(self.site(name), "model", digest)

        def build(_):
            assert not any(used == digest for _, used in self.in_use), "what is in use was built again"
            threading.current_thread().is_building = digest
            write_files(artifact)
            threading.current_thread().is_building = None

        def work():
            artifact.lease.take(SILENT)
            artifact.ensure_built(build, SILENT)
            self.in_use.add((name, digest))

        self.start(name, work)
        self.advance(name, steps)

    @rule(name=STACKS, steps=st.integers(0, 20))
    def destroy(self, name, steps):
        def work():
            self.in_use -= {(name, digest) for digest in DIGESTS}
            shared_resources.release_all(self.site(name), SILENT)

        self.start(name, work)
        self.advance(name, steps)

    @rule(name=STACKS, steps=st.integers(1, 6))
    def advance(self, name, steps):
        for _ in range(steps if name in self.commands else 0):
            self.commands[name].step()
            self.nothing_is_built_twice_at_once()

    @rule(name=STACKS)
    def kill(self, name):
        if name in self.commands:
            self.commands[name].kill()

    @invariant()
    def what_is_in_use_is_whole(self):
        keys = {entry.key for entry in self.bucket.entries()}
        assert {f"_artifacts/{digest}/{file}" for _, digest in self.in_use for file in FILES} <= keys

    def nothing_is_built_twice_at_once(self):
        building = [command.is_building for command in self.commands.values() if command.is_building]
        assert len(building) == len(set(building))

    def finish_all(self):
        for _ in range(500):
            if not (running := [command for command in self.commands.values() if not command.is_done]):
                return
            for command in running:
                command.step()
        raise AssertionError("the commands wait for each other for good")

    def teardown(self):
        try:
            self.finish_all()
            self.what_is_in_use_is_whole()
            for name in list(self.commands):
                self.destroy(name, 0)
            self.finish_all()
            assert list(self.bucket.entries()) == []
        finally:
            for command in self.commands.values():
                command.error = None
                command.kill()


@pytest.mark.parametrize("examples", [12, pytest.param(150, marks=pytest.mark.slow)])
def test_nothing_in_use_is_removed_and_nothing_is_left(minio, make_site, monkeypatch, examples):
    for method in ("_update_once", "_put", "delete"):
        monkeypatch.setattr(S3Store, method, in_turn(getattr(S3Store, method)))
    for module in (lease, ledger):
        monkeypatch.setattr(module, "Lock", own_lock)
    monkeypatch.setattr(locks, "RENEWAL_SECONDS", 1000)
    monkeypatch.setattr(time, "sleep", lambda _: None)
    options = settings(max_examples=examples, stateful_step_count=25, suppress_health_check=list(HealthCheck))
    run_state_machine_as_test(partial(Stacks, minio, make_site), settings=options)


@pytest.fixture
def quick_locks(monkeypatch):
    monkeypatch.setattr(locks, "RENEWAL_SECONDS", 0.1)
    monkeypatch.setattr(locks, "TAKEOVER_SECONDS", 2.0)


def leased(site):
    (artifact := SharedArtifact(site, "model", DIGESTS[0])).lease.take(SILENT)
    return artifact


def test_a_lock_of_another_machine_is_taken_over_only_when_it_is_no_longer_renewed(make_site, bucket, quick_locks):
    first, second, built = leased(make_site(bucket, "x_v1")), leased(make_site(bucket, "y_v1")), []
    lock = locks.Lock(holder="x_v1.backend", pid_space="elsewhere", pid=1)
    first.lease.change(lambda resource: setattr(resource, "lock", lock))
    (waiting := threading.Thread(target=second.ensure_built, args=(built.append, SILENT))).start()
    for lock.renewals in range(1, 16):
        time.sleep(0.2)
        first.lease.change(lambda resource: setattr(resource, "lock", lock))
    assert not built
    waiting.join(60)
    assert len(built) == 1


def test_a_builder_that_has_lost_its_lock_stops(make_site, bucket, quick_locks):
    artifact = leased(make_site(bucket, "x_v1"))

    def build(reporter):
        artifact.lease.change(lambda resource: setattr(resource, "lock", locks.Lock(holder="y_v1.backend")))
        while True:
            reporter.pause(0.01)

    with pytest.raises(BusyError, match="could not renew its lock"):
        artifact.ensure_built(build, SILENT)
    assert artifact.lease.held_resource().lock.holder == "y_v1.backend"


@pytest.mark.parametrize("lost", range(5))
def test_a_write_whose_response_is_lost_counts_once(minio, make_site, bucket, lost):
    with running_s3_proxy(minio) as proxy:
        proxy.fail(lambda: None, method="PUT", path=LEDGER_KEY, times=lost)
        fault = proxy.fail("lost", method="PUT", path=LEDGER_KEY)
        artifact = leased(site := make_site(bucket, "x_v1", proxy.access.endpoint))
        assert artifact.ensure_built(partial(write_files, artifact), SILENT) and artifact.is_intact()
        shared_resources.release_all(site, SILENT)
    assert fault.times == 0 and list(open_store(f"s3://{bucket}", minio).entries()) == []


def test_a_damaged_ledger_is_never_taken_for_an_empty_one(minio, make_site, bucket):
    artifact = leased(site := make_site(bucket, "x_v1"))
    artifact.ensure_built(partial(write_files, artifact), SILENT)
    open_store(f"s3://{bucket}", minio).put(LEDGER_KEY, b'{"resources": ')
    for work in (Ledger.at(site).read, partial(leased, make_site(bucket, "y_v1")), partial(artifact.release, SILENT)):
        with pytest.raises(SlipwayError, match=r"_leases\.json is damaged"):
            work()
    assert len(list(artifact.store.entries())) == len(FILES)


def test_a_full_store_loses_only_an_artifact_that_no_other_stack_holds(minio, make_site, bucket):
    with running_s3_proxy(minio) as proxy:
        first, second = (leased(make_site(bucket, name, proxy.access.endpoint)) for name in ("x_v1", "y_v1"))
        first.ensure_built(lambda _: first.store.put("model.safetensors", b"weights"), SILENT)
        proxy.full = True
        with pytest.raises(SlipwayError, match="XMinioStorageFull"):
            first.release(SILENT)
        assert first.is_intact() and second.is_intact()
        proxy.heal()
        first.release(SILENT)
        proxy.full = True
        second.release(SILENT)
    assert list(open_store(f"s3://{bucket}", minio).entries()) == []
