"""Declares a platform stack under Pulumi's mocks for each of the named settings in its argument, and prints them."""

import json
import sys
from collections import defaultdict
from unittest import mock

import pulumi

from components.platform import stack
from submission.platform import Platform

retained, declared = {}, defaultdict(list)


class Mocks(pulumi.runtime.Mocks):
    def new_resource(self, args):
        found = {**args.inputs, "type": args.typ, "name": args.name, "retained": retained.get(args.name, False)}
        declared[args.name.partition("-")[0]].append(found)
        return args.name, {"name": args.name, "arn": f"arn:{args.name}", **args.inputs}

    def call(self, args):
        return {}


def note_retention(args):
    retained[args.name] = bool(args.opts.retain_on_delete)


def declare():
    for name, settings in json.loads(sys.argv[1]).items():
        options = pulumi.ResourceOptions(transformations=[note_retention])
        stack.PlatformStack(name, Platform.model_validate(settings), options)


if __name__ == "__main__":
    pulumi.runtime.set_mocks(Mocks())
    with mock.patch("targets.kubernetes.host.updates.read_cluster_uid", return_value="a-cluster"):
        pulumi.runtime.test(declare)()
    ordered = {name: sorted(found, key=lambda each: (each["type"], each["name"])) for name, found in declared.items()}
    print(json.dumps(ordered))
