"""Creates and removes the platform's buckets in an S3 store other than AWS."""

from typing import Any

from stack_state.site import Site
from targets.buckets import open_bucket

_UNSUPPORTED_CODES = ("MalformedXML", "NotImplemented", "InvalidArgument", "InvalidRequest")


def create_bucket(site: Site, name: str, rules: list[Any]) -> list[str]:
    """Creates the bucket and adds the lifecycle rules to those it has. Returns the ids that the store rejects."""
    store = open_bucket(site, name)
    store.ensure_bucket()
    own_ids = {rule["ID"] for rule in rules}
    others: list[Any] = []
    rejected: list[str] = []
    with store.translate_errors("manage the bucket", "NoSuchLifecycleConfiguration", *_UNSUPPORTED_CODES):
        others = store.client.get_bucket_lifecycle_configuration(Bucket=name)["Rules"]
    accepted = [rule for rule in others if rule.get("ID") not in own_ids]
    for rule in rules:
        with store.translate_errors("manage the bucket", *_UNSUPPORTED_CODES):
            configuration: Any = {"Rules": [*accepted, rule]}
            store.client.put_bucket_lifecycle_configuration(Bucket=name, LifecycleConfiguration=configuration)
            accepted.append(rule)
            continue
        rejected.append(rule["ID"])  # reached only if `translate_errors` has suppressed one of those codes
    return rejected


def remove_bucket(site: Site, name: str) -> None:
    store = open_bucket(site, name)
    store.clear()
    with store.translate_errors("manage the bucket", "NoSuchBucket"):
        store.client.delete_bucket(Bucket=name)
