"""The platform's IAM policies, and its buckets' policies and lifecycle rules."""

from typing import Any

from arena.events import EVENTS_PREFIX
from stack_state.journal import RETENTION_DAYS
from stack_state.site import HISTORY_PREFIX, USAGE_PREFIX
from submission.plan import COMPILE_CACHE_PREFIX
from submission.platform import Platform
from submission.settings.arena import MAX_RETENTION_DAYS
from submission.settings.engines import COMPILE_CACHE_DAYS
from targets.kubernetes.naming import BUILDER, PREDICTOR, ROUTER
from targets.leases.ledger import LEDGER_KEY

Document = dict[str, Any]

ABORT_UPLOAD_DAYS = 2


def bucket_names(platform: Platform) -> list[str]:
    """Returns the models bucket and the rewards bucket, or one name if they are the same."""
    return list(dict.fromkeys([platform.models_bucket, platform.rewards_bucket]))


def lifecycle_rules(platform: Platform, bucket: str) -> list[Document]:
    """Returns rules in the S3 API's format. They keep the journal's empty markers, so no submission id is reused."""
    uploads = {
        "ID": "unfinished-uploads",
        "Status": "Enabled",
        "Filter": {"Prefix": ""},
        "AbortIncompleteMultipartUpload": {"DaysAfterInitiation": ABORT_UPLOAD_DAYS},
    }
    lifetimes = {
        "old-journals": (HISTORY_PREFIX, RETENTION_DAYS),
        "old-compiled": (COMPILE_CACHE_PREFIX, COMPILE_CACHE_DAYS),
        "old-events": (EVENTS_PREFIX, MAX_RETENTION_DAYS),
    }
    expiries = [
        {
            "ID": name,
            "Status": "Enabled",
            "Filter": {"And": {"Prefix": prefix, "ObjectSizeGreaterThan": 1}},
            "Expiration": {"Days": days},
        }
        for name, (prefix, days) in lifetimes.items()
    ]
    return [uploads, *expiries] if bucket == platform.models_bucket else [uploads]


def bucket_policy(platform: Platform, bucket: str) -> Document:
    arn = _arn(platform, bucket)
    plain_text = {"Bool": {"aws:SecureTransport": "false"}}
    return _policy(_statement("Deny", ["s3:*"], [arn, f"{arn}/*"]) | {"Principal": "*", "Condition": plain_text})


def trust_policy(platform: Platform, account: str) -> Document:
    """Lets only the pods of this service account assume the role."""
    provider = str(platform.cluster.oidc_provider_arn)
    issuer = provider.partition("oidc-provider/")[2]
    claims = {
        f"{issuer}:sub": f"system:serviceaccount:{platform.namespace}:{account}",
        f"{issuer}:aud": "sts.amazonaws.com",
    }
    return _policy(
        {
            "Effect": "Allow",
            "Principal": {"Federated": provider},
            "Action": ["sts:AssumeRoleWithWebIdentity"],
            "Condition": {"StringEquals": claims},
        }
    )


def access_policy(platform: Platform, account: str) -> Document:
    """Lets the builder write artifacts, the predictor read them and report usage, and the router keep events."""
    buckets, key = [_arn(platform, name) for name in bucket_names(platform)], platform.cluster.buckets.kms_key
    on_key = [_key_statement(["kms:Decrypt", "kms:GenerateDataKey"], key)] if key else []
    writes = ["s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload", "s3:ListMultipartUploadParts"]
    on_buckets, on_objects = ["s3:ListBucket"], ["s3:GetObject", *([] if account == PREDICTOR else writes)]
    if account == ROUTER:
        # Without leave to list the whole bucket, S3 answers 403 for a missing object.
        events = _statement("Allow", on_objects, [f"{buckets[0]}/{EVENTS_PREFIX}*"])
        return _policy(_statement("Allow", on_buckets, buckets[:1]), events, *on_key)
    on_buckets += ["s3:ListBucketMultipartUploads"] if account == BUILDER else []
    closed = [HISTORY_PREFIX, EVENTS_PREFIX, *([COMPILE_CACHE_PREFIX] if account == BUILDER else [])]
    denied = [*(f"{buckets[0]}/{prefix}*" for prefix in closed), *(f"{arn}/{LEDGER_KEY}" for arn in buckets)]
    return _policy(
        _statement("Allow", on_buckets, buckets),
        _statement("Allow", on_objects, [f"{arn}/*" for arn in buckets]),
        _statement("Deny", on_objects, denied),
        *([_statement("Allow", ["s3:PutObject"], [f"{buckets[0]}/{USAGE_PREFIX}*"])] if account == PREDICTOR else []),
        *on_key,
    )


def _key_statement(actions: list[str], arn: str) -> Document:
    """Allows the use of a KMS key. IAM does not follow an alias in `Resource`, so a condition names an alias."""
    account, _, resource = arn.rpartition(":")
    if not resource.startswith("alias/"):
        return _statement("Allow", actions, [arn])
    has_alias = {"ForAnyValue:StringEquals": {"kms:ResourceAliases": resource}}
    return _statement("Allow", actions, [f"{account}:key/*"]) | {"Condition": has_alias}


def _arn(platform: Platform, bucket: str) -> str:
    region = platform.s3.region if platform.s3 else ""
    by_region = "aws-cn" if region.startswith("cn-") else "aws-us-gov" if region.startswith("us-gov-") else "aws"
    provider = platform.cluster.oidc_provider_arn
    return f"arn:{provider.split(':')[1] if provider else by_region}:s3:::{bucket}"


def _statement(effect: str, actions: list[str], resources: list[str]) -> Document:
    return {"Effect": effect, "Action": actions, "Resource": resources}


def _policy(*statements: Document) -> Document:
    return {"Version": "2012-10-17", "Statement": list(statements)}
