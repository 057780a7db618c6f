import copy

from stack_state.snapshot import StackSnapshot


def test_what_a_later_pulumi_rewrites_in_a_refused_update_is_no_change():
    """Its refresh drops empty lists, and it keeps the stack's config in its own provider."""
    provider = {"urn": "p", "custom": True, "type": "pulumi:providers:pulumi-python", "inputs": {"submission": "/a"}}
    claim = {"urn": "c", "custom": True, "type": "pulumi-python:dynamic/slipway:Claim", "inputs": {"site": "{}"}}
    before = {"resources": [provider, claim | {"propertyDependencies": {"site": []}}]}
    after = copy.deepcopy({"resources": [provider | {"inputs": {"submission": "/b"}}, claim | {"modified": "later"}]})
    assert StackSnapshot(after).inputs == StackSnapshot(before).inputs
    after["resources"][1]["inputs"]["site"] = "{ }"
    assert StackSnapshot(after).inputs != StackSnapshot(before).inputs
