"""A teardown that races another. The engine is a stand-in, since the real one stumbles only by chance."""

import pytest

from components.pulumi_errors import NoSuchStackError, PulumiCrashedError
from fleet.automation.workspace import Workspace
from stack_state.site import Site
from submission.errors import SlipwayError
from submission.platform import Platform


class StandInEngine:
    def __init__(self, folder, error, stack_remains):
        self.folder, self.errors, self.stack_remains, self.calls = folder, [error], stack_remains, []
        self.environment = {"PULUMI_BACKEND_URL": f"file://{folder}"}

    def run(self, *arguments, **_):
        self.calls.append(arguments[1] if arguments[0] == "stack" else arguments[0])
        if self.calls[-1] == "destroy" and self.errors:
            raise self.errors.pop()
        if self.calls[-1] == "export" and not self.stack_remains:
            raise NoSuchStackError("no stack")
        return "{}"


def destroy(engine):
    Workspace(engine, Site.for_stack(Platform(), "m_v1", "backend"), None, lambda _: None).destroy()
    return engine.calls


def test_a_crash_is_no_failure_once_the_other_teardown_has_removed_the_stack(tmp_path):
    assert destroy(StandInEngine(tmp_path, PulumiCrashedError("panic"), False)) == ["destroy", "export"]


def test_a_crash_is_tried_again_while_the_stack_remains(tmp_path):
    assert destroy(StandInEngine(tmp_path, PulumiCrashedError("panic"), True)) == ["destroy", "export", "destroy", "rm"]


def test_any_other_failure_is_reported(tmp_path):
    with pytest.raises(SlipwayError, match="S3 is down"):
        destroy(StandInEngine(tmp_path, SlipwayError("S3 is down"), True))
