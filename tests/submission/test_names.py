import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from submission.names import (
    MAX_NAMESPACE,
    canonical_id,
    dashed_id,
    kubernetes_name,
    matches_pattern,
    submission_id,
    validate_id,
    version_from_id,
)
from submission.plan import stack_prefix

repos = st.from_regex(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,30}/[A-Za-z0-9_][A-Za-z0-9_.-]{0,60}", fullmatch=True)
versions = st.integers(1, 99_999)
ids = st.from_regex(r"[a-z0-9]([a-z0-9_-]{0,61}[a-z0-9])?", fullmatch=True)
namespaces = st.integers(1, MAX_NAMESPACE).map(lambda length: "n" * length)


@pytest.mark.parametrize(
    ("repo", "version", "expected"),
    [
        ("mistralai/Mixtral-8x7B-Instruct-v0.1", 33, "mistralai-mixtral-8x7b-_3473_v33"),
        ("aetherwiing/MN-12B-Starcannon-v3", 1, "aetherwiing-mn-12b-starc_3554_v1"),
        ("Sao10K/12B-Spiced-v1", 2, "sao10k-12b-spiced-v1_v2"),
        ("Sao10K/14B-Qwen2.5-Kunou-v1", 1, "sao10k-14b-qwen2-5-kunou-v1_v1"),
        ("mistralai/Codestral-22B-v0.1", 1, "mistralai-codestral-22b-v0-1_v1"),
        ("/anywhere/on/disk/My Model", 1, "my-model_v1"),
        ("/models/模型", 1, "model_v1"),
    ],
)
def test_ids(repo, version, expected):
    assert submission_id(repo, version) == expected


@given(repos, versions)
def test_a_derived_id_is_valid_and_carries_its_version(repo, version):
    identifier = submission_id(repo, version)
    assert validate_id(identifier) == identifier
    assert len(identifier) <= 32
    assert version_from_id(identifier) == version


@given(repos, st.lists(versions, min_size=2, max_size=20, unique=True), namespaces)
def test_versions_share_no_name_and_no_prefix(repo, several, namespace):
    identifiers = [submission_id(repo, version) for version in several]
    assert len({kubernetes_name(name, namespace, "0123abcd") for name in identifiers}) == len(several)
    prefixes = [stack_prefix(name, role) for name in identifiers for role in ("model", "reward")]
    assert not any(a.startswith(b) for i, a in enumerate(prefixes) for j, b in enumerate(prefixes) if i != j)


@given(ids, namespaces, st.sampled_from(["", "0123abcd"]))
def test_kubernetes_names_are_valid(identifier, namespace, suffix):
    name = kubernetes_name(identifier, namespace, suffix)
    assert re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", name)
    assert "--" not in name
    assert len(name) <= 47
    assert len(name) + len(namespace) <= 52
    assert name.endswith(suffix)


@given(ids, ids, ids, namespaces)
def test_ids_share_a_kubernetes_name_only_if_they_share_the_s3_name_that_one_of_them_claims(stem, a, b, namespace):
    a, b = f"{stem}{a}"[-63:].lstrip("-_"), f"{stem}{b}"[-63:].lstrip("-_")
    assert dashed_id(a) == dashed_id(b) or kubernetes_name(a, namespace) != kubernetes_name(b, namespace)


@pytest.mark.parametrize("text", ["", "Upper_v1", "a/b", "..", "-a", "a_", "a b", "x" * 64, "platform", "a\n"])
def test_invalid_ids(text):
    with pytest.raises(ValueError, match=r"must be|platform"):
        validate_id(text)


@pytest.mark.parametrize(
    ("identifier", "pattern", "matches"),
    [
        ("baseline_v1", "baseline-v1", True),
        ("baseline_v1", "Baseline_*", True),
        ("baseline-v1", "BASELINE_V?", True),
        ("acme-long-_3473_v3", "acme-long-3473-v3", True),
        ("acme-long-_3473_v3", "acme-long??3473_*", True),
        ("a_v5", "a-v[1-9]", True),
        ("a-v5", "a_v[1-9]", True),
        ("a-v5", "a[_]v5", True),
        ("a_v5", "a[-]v5", True),
        ("a_v5", "a[!_]v5", False),
        ("a_v5", "a-v[1-4]", False),
        ("baseline_v10", "baseline-v1", False),
        ("baselinev1", "baseline-v1", False),
    ],
)
def test_a_pattern_matches_both_spellings_in_any_case(identifier, pattern, matches):
    assert matches_pattern(identifier, pattern) is matches


@given(ids)
def test_every_spelling_of_an_id_has_one_canonical_form(identifier):
    spellings = [identifier, identifier.upper(), dashed_id(identifier), identifier.replace("-", "_")]
    assert {canonical_id(each) for each in spellings} == {dashed_id(identifier)}
    assert all(matches_pattern(identifier, each) for each in spellings)
