"""What the stories of an upgrade share, on both targets."""

import json
from datetime import datetime, timedelta
from unittest import mock

from storage.store import open_store

API_KEY = "key-of-the-release-90d2"
AUTHORIZED = {"Authorization": f"Bearer {API_KEY}"}


def before_the_upgrade(release, user):
    """A context in which the user's `slipway` is the release's."""
    return mock.patch.object(user, "command", release.command)


def stages(journal, name):
    """Those that did work, oldest first. Preflight runs in every update."""
    events = [json.loads(journal.get(entry.key)) for entry in journal.entries(f"{name}/events/")]
    return [event["name"] for event in events if event["kind"] == "stage" and event["name"] != "preflight"]


def artifact_objects(outputs, access):
    """With their times, since a rebuild would write the same bytes."""
    found = {}
    for uri in filter(None, (outputs["model_uri"], outputs["reward_uri"])):
        store = open_store(uri, access)
        listed = store.client.list_objects_v2(Bucket=store.bucket, Prefix=uri.split("/", 3)[3])["Contents"]
        found |= {each["Key"]: (each["ETag"], each["LastModified"]) for each in listed}
    return found


def assert_moved_unchanged(outputs, released_objects, access):
    """The shared artifacts hold the bytes that the release built, and the stack's own copies are gone."""

    def contents(objects):
        return sorted((key.rpartition("/")[2], etag) for key, (etag, _) in objects.items() if "manifest" not in key)

    assert contents(artifact_objects(outputs, access)) == contents(released_objects)
    for uri in (outputs["model_uri"], outputs["reward_uri"]):
        bucket = open_store(uri.partition("_artifacts/")[0], access)
        assert not released_objects.keys() & {entry.key for entry in bucket.entries()}


def within(document, released):
    """`document` without the keys that a later release has added, at any depth."""
    if isinstance(document, dict) and isinstance(released, dict):
        return {key: within(value, released[key]) for key, value in document.items() if key in released}
    return document


def assert_listed_alike(row, released):
    """The release took its times from the journal, and they are now the backend's, which differ by a step or two."""
    times = [key for key in ("created", "updated") if key in released]
    for key in times:
        assert abs(datetime.fromisoformat(row[key]) - datetime.fromisoformat(released[key])) < timedelta(minutes=2)
    assert within(row, released) | {key: released[key] for key in times} == released


def report(user, name):
    user.run("report", name, "--output", "report.html")
    return (user.folder / "report.html").read_text()


def assert_previews_are_empty(user, name, file):
    (preview,) = user.json("preview", file)
    assert (preview["outcome"], preview["changes"]) == ("no changes", [])
    user.pulumi("stack", "select", name)
    user.pulumi("config", "set-all", f"--plaintext=submission={file}", f"--plaintext=platform={user.platform_file}")
    user.pulumi("preview", "--diff", "--expect-no-changes")
