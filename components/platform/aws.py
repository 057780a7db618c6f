"""The platform's buckets and IAM roles on AWS."""

import json
from typing import Any

import pulumi_aws as aws
from pulumi import Output, Resource, ResourceOptions

from submission.platform import Platform
from targets.kubernetes.platform import policies

_TAGS = {"app": "slipway"}


def options(name: str, platform: Platform, parent: Resource, after: list[Resource]) -> ResourceOptions:
    """Uses the platform file's region if it has one, and otherwise that of the user's AWS settings."""
    provider = None
    if platform.s3:
        provider = aws.Provider(f"{name}-aws", region=platform.s3.region, opts=ResourceOptions(parent=parent))
    return ResourceOptions(parent=parent, depends_on=after, provider=provider)


def bucket(name: str, platform: Platform, bucket_name: str, opts: ResourceOptions) -> list[Resource]:
    """Declares a private, encrypted bucket. Unless `force_destroy` is set, `destroy` leaves it and its settings."""
    settings = platform.cluster.buckets
    opts = opts.merge(ResourceOptions(retain_on_delete=not settings.force_destroy))
    made = aws.s3.Bucket(name, bucket=bucket_name, force_destroy=settings.force_destroy, tags=_TAGS, opts=opts)
    private = aws.s3.BucketPublicAccessBlock(
        f"{name}-private",
        bucket=made.bucket,
        block_public_acls=True,
        block_public_policy=True,
        ignore_public_acls=True,
        restrict_public_buckets=True,
        opts=opts,
    )
    cipher: Any = {"sse_algorithm": "AES256"}
    if settings.kms_key:
        cipher = {"sse_algorithm": "aws:kms", "kms_master_key_id": settings.kms_key}
    encrypted = aws.s3.BucketServerSideEncryptionConfiguration(
        f"{name}-encrypted",
        bucket=made.bucket,
        rules=[{"apply_server_side_encryption_by_default": cipher, "bucket_key_enabled": bool(settings.kms_key)}],
        opts=opts,
    )
    rules = [_lifecycle_rule(rule) for rule in policies.lifecycle_rules(platform, bucket_name)]
    expiry = aws.s3.BucketLifecycleConfiguration(f"{name}-expiry", bucket=made.bucket, rules=rules, opts=opts)
    # The policy waits for the public access block, since S3 refuses two changes of access at once.
    document = json.dumps(policies.bucket_policy(platform, bucket_name))
    tls = aws.s3.BucketPolicy(f"{name}-tls", bucket=private.bucket, policy=document, opts=opts)
    return [made, private, encrypted, expiry, tls]


def role(name: str, platform: Platform, account: str, opts: ResourceOptions) -> tuple[Output[str], list[Resource]]:
    """Declares the role that the pods of `account` assume. Returns its ARN and its resources."""
    made = aws.iam.Role(
        name,
        name_prefix=f"{account}-",
        description=f"Taken by the service account {platform.namespace}/{account}",
        assume_role_policy=json.dumps(policies.trust_policy(platform, account)),
        tags=_TAGS,
        opts=opts,
    )
    document = json.dumps(policies.access_policy(platform, account))
    return made.arn, [made, aws.iam.RolePolicy(f"{name}-s3", role=made.name, policy=document, opts=opts)]


def _lifecycle_rule(rule: policies.Document) -> Any:
    """Converts a rule from the form of S3's API to that of pulumi-aws."""
    common = {"id": rule["ID"], "status": rule["Status"]}
    if uploads := rule.get("AbortIncompleteMultipartUpload"):
        abort = {"days_after_initiation": uploads["DaysAfterInitiation"]}
        return common | {"filter": {"prefix": ""}, "abort_incomplete_multipart_upload": abort}
    matching = rule["Filter"]["And"]
    both = {"prefix": matching["Prefix"], "object_size_greater_than": matching["ObjectSizeGreaterThan"]}
    return common | {"filter": {"and_": both}, "expiration": {"days": rule["Expiration"]["Days"]}}
