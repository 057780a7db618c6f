"""Holds a promotion's place in its channel, and judges the new member at each step."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from checks.client import HttpEndpoint
from checks.stress.live_traffic import judged_requests, live_traffic_problems
from checks.stress.runner import run_gate
from components.progress import INTERRUPTED, Message
from fleet.automation import interrupts
from fleet.automation.workspace import Listener
from http_support.headers import SUBMISSION_HEADER
from stack_state.records import SubmissionRecord
from submission.ages import format_duration
from submission.errors import SlipwayError
from submission.settings.gate import Gate
from targets.channel_counts import MemberCounts, RequestCounts, read_counts
from targets.channels import ChannelState, Promotion
from targets.hosts import host_for
from targets.live_channel import LiveChannel, SupersededError
from targets.locks import RENEWAL_SECONDS

_POLL_SECONDS = 1.0
_MAX_UNREAD_SECONDS = 30


@dataclass(frozen=True)
class Evidence:
    """What each step must show."""

    # The fewest seconds, and the fewest real requests.
    hold: float
    min_requests: int
    # It fails if too few have come, and none has for this many seconds.
    wait: float


@dataclass
class PromotionWatch:
    """It is also the `Reporter` of the promotion's changes, and so stops them."""

    channel: LiveChannel
    promotion: Promotion
    listener: Listener
    stage: str = "traffic"
    _is_superseded: threading.Event = field(default_factory=threading.Event)
    # The router's last counts of the new member, by replica, and what they have grown by during this step.
    _last: dict[str, MemberCounts] = field(default_factory=dict)
    _seen: RequestCounts = field(default_factory=RequestCounts)

    def report(self, text: str, fraction: float | None = None) -> None:
        self.listener(Message(kind="progress", stage=self.stage, text=text))

    def pause(self, seconds: float = 0) -> None:
        if interrupts.requested.wait(seconds):
            raise SlipwayError(INTERRUPTED)
        if self._is_superseded.is_set():
            raise SupersededError(self.channel.site.submission_id)

    @contextmanager
    def renewing(self) -> Iterator[None]:
        """Shows other machines that the promotion is running, and notices when a rollback has stopped it."""
        done = threading.Event()

        def renew(live: ChannelState) -> ChannelState:
            if not (live.promotion and live.promotion.lock == self.promotion.lock):
                raise SupersededError(live.channel)
            return live.model_copy(update={"promotion": self.renewed()})

        def keep_renewing() -> None:
            while not done.wait(RENEWAL_SECONDS / 2):
                try:
                    self.channel.amend(renew)
                except SupersededError:
                    self._is_superseded.set()
                except SlipwayError:
                    continue  # the API server may be back in time

        (thread := threading.Thread(target=keep_renewing, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def renewed(self) -> Promotion:
        return self.promotion.model_copy(update={"renewed": time.time()})

    def begin_step(self, stage: str) -> None:
        """Starts counting. It comes before the step's change, so that no failure under the new shares is missed."""
        try:
            self._last = read_counts(self.channel.router).get(self.promotion.member, {})
        except SlipwayError as error:
            raise SlipwayError(f"The channel's real requests cannot be watched: {error}.") from None
        self.stage, self._seen = stage, RequestCounts()

    def judge_step(self, record: SubmissionRecord, url: str, gate: Gate, evidence: Evidence) -> None:
        """Sends the new member the stress check's requests beside the real ones, and then watches the real ones."""
        site, member = self.channel.site, self.promotion.member
        with host_for(site).endpoints.connect(site, url) as address:
            endpoint = HttpEndpoint(address, None, record.api_key, {SUBMISSION_HEADER: member})
            verdict = run_gate(
                endpoint, gate, record.plan.generation_params, on_progress=self.report, on_waiting=self.pause
            )
        if not verdict.passed:
            raise SlipwayError(f"{member} missed the gate's budgets {self.stage}. {verdict.text}")
        self.report(verdict.text.partition("\n")[0])
        self._watch(gate, evidence)

    def _watch(self, gate: Gate, evidence: Evidence) -> None:
        member, count = self.promotion.member, 0
        started = last_request = time.monotonic()
        # Until the end there are too few requests to judge rates, unless the budget allows no failure at all.
        early = gate.model_copy(update={"latency": {}, "max_error_rate": 1 if gate.max_error_rate else 0})
        while True:
            problem, now = self._poll(), time.monotonic()
            if judged_requests(self._seen.statuses) > count:
                count, last_request = judged_requests(self._seen.statuses), now
            is_held = now - started >= evidence.hold
            is_done = is_held and count >= evidence.min_requests
            problems = live_traffic_problems(
                gate if is_done else early, self._seen.statuses, self._seen.latency_buckets
            )
            if problems := [*problems, *([f"The router has taken it out: it {problem}."] if problem else [])]:
                raise SlipwayError(f"{member} missed the gate's budgets {self.stage}. {' '.join(problems)}")
            if is_done:
                self.report(f"{count} real requests were within the budgets" if count else "it had no real requests")
                return
            if is_held and now - last_request > evidence.wait:
                raise SlipwayError(
                    f"{member} has had {count or 'no'} real requests {self.stage}, and needs {evidence.min_requests}. "
                    f"None has come for {format_duration(evidence.wait)}. Give it longer with --wait, or promote it "
                    "without real traffic with --min-requests 0."
                )
            self.report(f"watching real requests: {count} so far, of at least {evidence.min_requests}")
            self.pause(_POLL_SECONDS)

    def _poll(self) -> str:
        """Adds the router's latest counts, and returns the reason why the member is out, or ""."""
        deadline = time.monotonic() + _MAX_UNREAD_SECONDS
        while True:
            self.pause()
            try:
                counts = read_counts(self.channel.router).get(self.promotion.member, {})
                break
            except SlipwayError as error:  # a replica may be being replaced
                if time.monotonic() > deadline:
                    raise SlipwayError(f"The channel's real requests cannot be watched: {error}.") from None
                self.pause(_POLL_SECONDS)
        for replica, now in counts.items():
            self._seen.add(now.real.since(self._last.get(replica, MemberCounts()).real))
        self._last |= counts
        return next((each.problem for each in counts.values() if each.problem), "")
