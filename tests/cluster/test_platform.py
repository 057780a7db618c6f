"""The platform stack. Its AWS resources run under Pulumi's mocks; a real MinIO also enforces its IAM policies."""

import json
import os
import subprocess
import sys

import boto3
import pytest
from botocore.exceptions import ClientError

from components.platform.stack import PlatformStack
from submission.errors import RefusedError
from submission.platform import Platform
from targets.buckets import open_bucket
from targets.kubernetes.client.api import Api
from targets.kubernetes.platform import platform_namespace, policies, s3_buckets
from tests.cluster.rig.bench import BASICS

ISSUER = "oidc.eks.eu-west-1.amazonaws.com/id/ABC"
OIDC = f"arn:aws:iam::123456789012:oidc-provider/{ISSUER}"
KEY = "arn:aws:kms:eu-west-1:123456789012:key/k"
VARIANTS = {
    "default": {},
    "forced": {"buckets": {"force_destroy": True, "kms_key": KEY}},
    "existing": {"buckets": {"existing": True}, "existing_namespace": True},
}


@pytest.fixture(scope="module")
def declared(root):
    """What each variant declares, by type. Pulumi's runtime is global, so it gets a process of its own."""
    settings = {
        name: BASICS | {"s3": {"region": "eu-west-1"}, "cluster": {"oidc_provider_arn": OIDC, **cluster}}
        for name, cluster in VARIANTS.items()
    }
    command = [sys.executable, "-m", "tests.cluster.rig.mocked_platform", json.dumps(settings)]
    return json.loads(subprocess.run(command, cwd=root, env=os.environ, check=True, stdout=subprocess.PIPE).stdout)


def of(resources, kind):
    return [each for each in resources if each["type"].endswith(f":{kind}")]


def statements(resource, key="policy"):
    return json.loads(resource[key])["Statement"]


def test_buckets_are_private_encrypted_and_kept(declared):
    made = declared["default"]
    assert [(each["bucket"], each["forceDestroy"]) for each in of(made, "Bucket")] == [
        ("the-models", False),
        ("the-rewards", False),
    ]
    blocks = ("blockPublicAcls", "blockPublicPolicy", "ignorePublicAcls", "restrictPublicBuckets")
    assert [[each[key] for key in blocks] for each in of(made, "BucketPublicAccessBlock")] == [[True] * 4] * 2
    ciphers = [each["rules"][0] for each in of(made, "BucketServerSideEncryptionConfiguration")]
    assert [each["applyServerSideEncryptionByDefault"] for each in ciphers] == [{"sseAlgorithm": "AES256"}] * 2
    assert statements(of(made, "BucketPolicy")[0]) == [
        {
            "Effect": "Deny",
            "Principal": "*",
            "Action": ["s3:*"],
            "Resource": ["arn:aws:s3:::the-models", "arn:aws:s3:::the-models/*"],
            "Condition": {"Bool": {"aws:SecureTransport": "false"}},
        }
    ]
    assert {each["retained"] for each in made if each["type"].startswith("aws:s3")} == {True}


def test_uploads_and_journals_expire_but_version_markers_do_not(declared):
    models, rewards = (each["rules"] for each in of(declared["default"], "BucketLifecycleConfiguration"))
    assert models[:1] == rewards and rewards[0]["abortIncompleteMultipartUpload"] == {"daysAfterInitiation": 2}
    assert models[1]["filter"] == {"and": {"prefix": "_history/", "objectSizeGreaterThan": 1}}
    assert models[1]["expiration"] == {"days": 90}


def test_each_account_has_a_role_that_only_it_can_take(declared):
    made = declared["default"]
    for role, account in zip(of(made, "Role")[:3], of(made, "ServiceAccount"), strict=True):
        (trust,) = statements(role, "assumeRolePolicy")
        assert trust["Principal"] == {"Federated": OIDC}
        assert trust["Condition"]["StringEquals"] == {
            f"{ISSUER}:sub": f"system:serviceaccount:models:{account['metadata']['name']}",
            f"{ISSUER}:aud": "sts.amazonaws.com",
        }
        assert account["metadata"]["annotations"]["eks.amazonaws.com/role-arn"] == f"arn:{role['name']}"
    assert of(made, "Secret") == []


def test_the_builder_may_write_and_the_predictor_only_its_usage(declared):
    def allowed(policy):
        return {action for each in statements(policy) if each["Effect"] == "Allow" for action in each["Action"]}

    builder, predictor, _ = of(declared["default"], "RolePolicy")
    assert allowed(predictor) == {"s3:ListBucket", "s3:GetObject", "s3:PutObject"}
    assert {"s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"} < allowed(builder)
    ledgers = "models/_leases.json", "rewards/_leases.json"
    for effect, paths in (
        ("Allow", ("models", "models/*", "rewards", "rewards/*")),
        ("Deny", (*(f"models/_{name}/*" for name in ("history", "compiled", "events")), *ledgers)),
    ):
        arns = {arn for each in statements(builder) if each["Effect"] == effect for arn in each["Resource"]}
        assert arns == {f"arn:aws:s3:::the-{path}" for path in paths}
    assert allowed(of(declared["forced"], "RolePolicy")[1]) == allowed(predictor) | {
        "kms:Decrypt",
        "kms:GenerateDataKey",
    }


def test_a_key_named_by_its_alias_is_granted_by_a_condition():
    """IAM applies a statement whose resource is an alias to the alias alone, and never to its key."""
    settings = BASICS | {"cluster": {"buckets": {"kms_key": KEY.replace("key/k", "alias/team/models")}}}
    assert policies.access_policy(Platform.model_validate(settings), "slipway-builder")["Statement"][-1] == {
        "Effect": "Allow",
        "Action": ["kms:Decrypt", "kms:GenerateDataKey"],
        "Resource": ["arn:aws:kms:eu-west-1:123456789012:key/*"],
        "Condition": {"ForAnyValue:StringEquals": {"kms:ResourceAliases": "alias/team/models"}},
    }


def test_force_destroy_and_a_key_of_ones_own(declared):
    made = declared["forced"]
    assert [(each["forceDestroy"], each["retained"]) for each in of(made, "Bucket")] == [(True, False)] * 2
    cipher = of(made, "BucketServerSideEncryptionConfiguration")[0]["rules"][0]["applyServerSideEncryptionByDefault"]
    assert cipher == {"sseAlgorithm": "aws:kms", "kmsMasterKeyId": KEY}


def test_existing_buckets_and_namespace_are_left_alone(declared):
    made = declared["existing"]
    assert [each for each in made if each["type"].startswith("aws:s3")] == of(made, "Namespace") == []
    assert len(of(made, "RolePolicy")) == 3


def test_a_real_store_enforces_those_policies(bench, minio):
    platform = bench().platform
    keys = {"aws_access_key_id": minio.access_key, "aws_secret_access_key": minio.secret_key}
    where = {"endpoint_url": minio.endpoint, "region_name": minio.region}

    def client(account):
        policy = json.dumps(policies.access_policy(platform, account))
        role = {"RoleArn": "arn:minio:iam:::role/any", "RoleSessionName": account, "Policy": policy}
        given = boto3.client("sts", **keys, **where).assume_role(**role)["Credentials"]
        session = boto3.Session(given["AccessKeyId"], given["SecretAccessKey"], given["SessionToken"])
        return session.client("s3", **where)

    builder, predictor = client("slipway-builder"), client("slipway-predictor")
    weights, journal = ({"Bucket": platform.models_bucket, "Key": key} for key in ("m-v1/d/w", "_history/m_v1/taken"))
    builder.put_object(**weights, Body=b"weights")
    builder.abort_multipart_upload(**weights, UploadId=builder.create_multipart_upload(**weights)["UploadId"])
    assert predictor.get_object(**weights)["Body"].read() == b"weights"
    router, names = client("slipway-router"), ("_events/prod.a/votes/v", "_history/_usage/u")
    votes, usage = ({"Bucket": platform.models_bucket, "Key": key} for key in names)
    predictor.put_object(**usage)
    for call in (router.put_object, router.get_object, router.delete_object, router.put_object):
        call(**votes)
    for call, place in (
        *((each.get_object, votes) for each in (builder, predictor)),
        *((each.put_object, votes) for each in (builder, predictor)),
        *((router.put_object, place) for place in (weights, journal, usage)),
        (router.get_object, weights),
        (predictor.put_object, journal),
        (predictor.put_object, weights),
        (predictor.delete_object, weights),
        (builder.put_object, journal),
    ):
        with pytest.raises(ClientError, match="AccessDenied"):
            call(**place)


def test_a_bucket_in_another_store_keeps_others_rules_and_goes_only_by_force(bench):
    made = bench()
    name = made.platform.models_bucket
    theirs = {"ID": "theirs", "Status": "Enabled", "Filter": {"Prefix": "tmp/"}, "Expiration": {"Days": 1}}
    s3_buckets.create_bucket(made.site, name, [theirs])
    for _ in range(2):
        s3_buckets.create_bucket(made.site, name, policies.lifecycle_rules(made.platform, name))
    store = open_bucket(made.site, name)
    rules = store.client.get_bucket_lifecycle_configuration(Bucket=name)["Rules"]
    assert [rule["ID"] for rule in rules if "Expiration" in rule] == [
        "theirs",
        "old-journals",
        "old-compiled",
        "old-events",
    ]
    store.put("_history/m_v1/taken", b"")
    s3_buckets.remove_bucket(made.site, name)
    assert not open_bucket(made.site, name).bucket_exists()


def test_someone_elses_namespace_is_not_adopted(bench, cluster, tmp_path):
    ours = bench().namespace
    cluster.plane.kubeconfig(tmp_path / "kubeconfig", "admin")
    platform_namespace.require_own_namespace(Api(ours))
    with pytest.raises(RefusedError, match="existing_namespace: true"):
        platform_namespace.require_own_namespace(Api("default"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "The local target has no platform stack"),
        (BASICS, "Set SLIPWAY_BUILDER_AWS_ACCESS_KEY_ID, "),
        (BASICS | {"s3": {"endpoint": "http://store"}, "cluster": {"oidc_provider_arn": OIDC}}, "cannot use"),
    ],
)
def test_a_platform_that_cannot_work_is_refused(settings, message):
    with pytest.raises(RefusedError, match=message):
        PlatformStack("platform", Platform.model_validate(settings))
