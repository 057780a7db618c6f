"""The time of an `up` with no change, on the test cluster and on the local target: `python -m benchmarks.cluster`.

Both use the tiny model and the fake predictor, since such an `up` only asks for the predictor's health.
"""

import os
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.commands import time_call
from tests.cluster.rig.cluster import Operator, description, running_cluster
from tests.support.checkpoints import tiny_checkpoint
from tests.support.hub import running_hub
from tests.support.minio import running_minio
from tests.support.slipway import Slipway

ROUNDS = 7


def deploy_on_both_targets(exit_stack, folder):
    for name in ("store", "cluster", "local"):
        (folder / name).mkdir()
    hub = exit_stack.enter_context(running_hub())
    hub.publish("acme/tiny", tiny_checkpoint(folder / "tiny"))
    minio = exit_stack.enter_context(running_minio(folder / "store"))
    cluster = exit_stack.enter_context(running_cluster(folder / "cluster", minio))
    settings = cluster.settings()
    cluster.prepare(settings)
    local = exit_stack.enter_context(Slipway(folder / "local", HF_ENDPOINT=hub.url))
    local.stand_in_predictor()
    users = {"local": local, "cluster": exit_stack.enter_context(Operator(folder / "operator", cluster, settings, hub))}
    for user in users.values():
        user.run("up", user.submission("acme/tiny"))
    return users


def main():
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION="true")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as exit_stack:
        users = deploy_on_both_targets(exit_stack, Path(folder))
        rounds = [{name: time_call(user.run, "up", "m_v1.yaml") for name, user in users.items()} for _ in range(ROUNDS)]
    medians = {name: statistics.median(each[name] for each in rounds) for name in users}
    print("| `slipway up`, no change | seconds | range |\n|---|---|---|")
    for name, median in medians.items():
        taken = [each[name] for each in rounds]
        print(f"| {name} | {median:.1f} | {min(taken):.1f} to {max(taken):.1f} |")
    print(f"\nThe cluster takes {medians['cluster'] / medians['local']:.2f} times as long; the target is at most 2.")
    print(f"The {description()}.")


if __name__ == "__main__":
    main()
