"""Random sequences of an operator's commands on real stacks. The Hub and the predictor are stand-ins.

After each step every stack that was not named is as it was and still answers, and every status is true. Hypothesis is
not used, since shrinking would take hours at seconds a step: a failure prints its steps, and its seed repeats it.
"""

import random
import shutil
import time
from dataclasses import dataclass, replace

import pytest

from submission.reading import read_channel
from tests.support.gates import TINY_GATE
from tests.support.slipway import ask

WHO = "X-Slipway-Submission"
NAMES = ("a_v1", "a_v10", "b_v1")


@dataclass(frozen=True)
class Expected:
    state: str
    # A failed one is held by the backend only if it was kept.
    is_held: bool = False
    top_k: int = 0
    outputs: dict | None = None
    # It last changed within this span.
    changed: tuple[float, float] = (0, 0)
    # If the platform's lifetimes removed it: the top_k that its file had then.
    expired_as: int | None = None

    @property
    def is_checked(self):
        return self.state in ("deployed", "inactive")


class Operator:
    def __init__(self, slipway, seed):
        self.slipway, self.random, self.expected = slipway, random.Random(seed), {}
        # The channel's shares, those before them, and its address.
        self.shares, self.before, self.url = {}, None, None

    def step(self):
        checked = [name for name, each in self.expected.items() if each.is_checked]
        steps = {self.up: (3, NAMES), self.failed_up: (3, NAMES), self.refused_edit: (2, NAMES), self.gc: (1, [""])}
        steps |= {self.expire: (3, list(self.expected)), self.toggle: (1, checked), self.up_unchanged: (1, checked)}
        steps |= {self.destroy_failed: (2, [""]), self.destroy_older: (1, checked)}
        live = [name for name, each in self.expected.items() if each.state == "deployed"]
        steps |= {self.share_out: (3, live), self.promote: (2, live * bool(self.shares)), self.outlive: (2, checked)}
        steps |= {self.roll_back: (1, [""] * bool(self.before)), self.close: (1, [""] * bool(self.shares))}
        steps |= {self.destroy_member: (1, list(self.shares))}
        steps |= {self.up_expired: (3, [name for name, each in self.expected.items() if each.expired_as])}
        possible = {step: found for step, found in steps.items() if found[1]} if checked else {self.up: (1, NAMES)}
        (step,) = self.random.choices(list(possible), [weight for weight, _ in possible.values()])
        name = self.random.choice(possible[step][1])
        print(step.__name__, name)
        self.began = time.time()
        step(name)
        self.check()

    def check(self):
        rows = {row["submission_id"]: row for row in self.slipway.json("ls", "--check")}
        channel = rows.pop("prod", {})
        assert channel.get("traffic", {}) == self.shares
        if self.shares:
            assert (channel["url"], channel["answers"]) == (self.url, True)
            assert read_channel(self.slipway.folder / "prod.yaml").traffic == self.shares
            assert ask(self.url).headers[WHO] in self.shares
        for name in self.shares:
            assert (
                ask(self.url, headers={WHO: name}).headers["X-Slipway-Revision"]
                == self.expected[name].outputs["revision"]
            )
        assert {name: row["status"] for name, row in rows.items()} == {n: e.state for n, e in self.expected.items()}
        for name, each in self.expected.items():
            assert rows[name]["answers"] is (True if each.state == "deployed" else None)
            if each.state == "deployed":
                assert rows[name]["url"] == each.outputs["url"]
                assert ask(each.outputs["url"]).headers["X-Slipway-Revision"] == each.outputs["revision"]
            if each.is_checked:
                assert self.slipway.bucket().get(each.outputs["model_uri"].split("/", 3)[3] + "slipway-manifest.json")

    def up(self, name):
        top_k = self._new_top_k()
        outputs = self.slipway.json("up", self._file(name, top_k=top_k))
        self._succeeded(name, outputs, top_k)

    def up_unchanged(self, name):
        before = self.expected[name]
        assert self.slipway.json("up", self._file(name, top_k=before.top_k)) == before.outputs

    def failed_up(self, name):
        before, keep = self.expected.get(name), self.random.random() < 0.5
        if before and (before.state == "inactive" or before.expired_as):  # it gets no endpoint that could fail
            return self.refused_edit(name)
        self.slipway.stand_in_predictor("status:500")
        self.slipway.run("up", self._file(name, top_k=self._new_top_k()), *["--keep-failed"] * keep, code=1)
        self.slipway.stand_in_predictor()
        return self._failed(name, keep)

    def refused_edit(self, name):
        self.slipway.run("up", self._file(name, max_input_tokens=4096), code=2)
        self._failed(name, is_kept=False)

    def toggle(self, name):
        before = self.expected[name]
        if name in self.shares:
            assert "the channel prod" in self.slipway.run("deactivate", name, code=2).text
            return
        outputs = self.slipway.json("deactivate" if before.state == "deployed" else "redeploy", name)
        self._succeeded(name, outputs, before.top_k)

    def expire(self, name):
        for path in (self.slipway.home.journal / name).glob("[es][vt]*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        if not self.expected[name].is_held:
            del self.expected[name]

    def share_out(self, name):
        other = self.random.choice(NAMES)
        wanted = {other: 30} | {name: 100 if other == name else 70}
        self._move(wanted, "up", self.slipway.channel(**wanted), "--undo-rollback")
        if self.shares:
            self.slipway.channel(**self.shares)

    def promote(self, name):
        wanted = dict(self.shares)
        if others := sorted(wanted.keys() - {name}):
            wanted[name] = wanted.get(name, 0) + wanted.pop(max(others, key=wanted.get))
        self._move(wanted, "promote", "prod", name, "--steps", "100", "--min-requests", "0")

    def roll_back(self, _):
        left = {name: share for name, share in self.before.items() if self._is_deployed(name)}
        self._move(self.before if len(left) != 1 else dict.fromkeys(left, 100), "rollback", "prod")

    def close(self, _):
        self.slipway.run("destroy", "prod")
        self.shares, self.before, self.url = {}, None, None

    def destroy_member(self, name):
        assert "the channel prod" in self.slipway.run("destroy", name, code=2).text

    def outlive(self, name):
        """Everything is due, and all others are protected."""
        others, before = [other for other in NAMES if other != name], self.expected[name]
        rules = {"deactivate_after": "0s", "destroy_inactive": "0s", "protected": others}
        self.slipway.platform(gate=TINY_GATE, lifetimes=rules)
        done = [each["submission_id"] for each in self.slipway.json("expire", "--yes") if each["done"]]
        self.slipway.platform()
        assert done == ([] if self._is_kept(name) else [name])
        if done and before.state == "deployed":
            outputs = self.slipway.json("status", name)
            self._succeeded(name, {key: outputs[key] for key in before.outputs}, before.top_k)
        elif done:
            self.expected[name] = Expected("torndown")
        if done:
            self.expected[name] = replace(self.expected[name], expired_as=before.top_k)

    def up_expired(self, name):
        assert self.slipway.json("up", self._file(name, top_k=self.expected[name].expired_as))["url"] is None

    def _move(self, wanted, *command):
        if not all(map(self._is_deployed, wanted)):
            self.slipway.run(*command, code=2)
            return
        url = self.slipway.json(*command)["url"]
        assert self.url in (None, url)
        if wanted != self.shares:
            self.shares, self.before, self.url = wanted, self.shares, url

    def _is_deployed(self, name):
        return name in self.expected and self.expected[name].state == "deployed"

    def _is_kept(self, name):
        return name in self.shares or name in (self.before or ())

    def gc(self, _):
        assert self.slipway.json("gc", "--remove") == []

    def destroy_failed(self, _):
        failed = {name for name, each in self.expected.items() if each.state == "failed"}
        assert self._destroyed("--failed") == failed

    def destroy_older(self, name):
        """Those from before the last change of `name`. Its own age is too near the limit to be judged."""
        limit = self.expected[name].changed[0]
        before = dict(self.expected)
        destroyed = self._destroyed("--older-than", f"{time.time() - limit:.3f}s")
        for other, each in before.items():
            if self._is_kept(other):
                assert other not in destroyed
            elif each.is_checked and each.changed[1] < limit:
                assert other in destroyed
            elif each.is_checked and each.changed[0] > limit:
                assert other not in destroyed

    def _destroyed(self, *selection):
        results = self.slipway.json("destroy", *selection, "--yes")
        destroyed = {each["submission_id"] for each in results if each["status"] == "torndown"} - {"prod"}
        self.expected |= {name: Expected("torndown") for name in destroyed}
        return destroyed

    def _succeeded(self, name, outputs, top_k):
        state = "deployed" if outputs["url"] else "inactive"
        self.expected[name] = Expected(state, True, top_k, outputs, (self.began, time.time()))

    def _failed(self, name, is_kept):
        before = self.expected.get(name) or Expected("failed")
        if not before.is_checked:
            self.expected[name] = replace(before, state="failed", is_held=before.is_held or is_kept, expired_as=None)

    def _new_top_k(self):
        return self.random.randrange(1, 10**6)

    def _file(self, name, **params):
        return self.slipway.submission("acme/tiny", name, generation_params=params)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("seed", "steps"),
    [
        pytest.param(0, 14, marks=pytest.mark.slow),
        *(pytest.param(seed, 40, marks=pytest.mark.faults) for seed in range(1, 5)),
    ],
)
def test_no_sequence_of_commands_harms_a_stack_that_it_does_not_name(slipway, seed, steps):
    slipway.stand_in_predictor()
    operator = Operator(slipway, seed)
    for _ in range(steps):
        operator.step()
    slipway.run("destroy", "prod", "--if-exists")
    slipway.run("destroy", "--older-than", "0s", "--yes")
    slipway.assert_nothing_left()
