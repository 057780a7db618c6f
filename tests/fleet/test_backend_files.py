import pytest

from fleet.automation.backend_files import open_pulumi_folder, remove_backups

KEPT = [
    "backups/other/m_v1/m_v1.1.json",
    "backups/slipway/m_v10/m_v10.1.json",
    "stacks/slipway/am_v1.json.bak",
    "stacks/slipway/m_v1.json",
    "stacks/slipway/m_v1.json.gz",
    "stacks/slipway/m_v10.json.bak",
]
BACKUPS = [
    "backups/slipway/m_v1/m_v1.1766743200.json",
    "stacks/slipway/m_v1.json.1766743200",
    "stacks/slipway/m_v1.json.18f4c01e2e4b0410.tmp",
    "stacks/slipway/m_v1.json.bak",
    "stacks/slipway/m_v1.json.gz.bak",
]


@pytest.mark.parametrize("kind", ["folder", "bucket"])
def test_only_the_backups_of_that_stack_go(kind, tmp_path, minio, bucket, monkeypatch):
    for name, value in minio.environment().items():
        monkeypatch.setenv(name, value)
    url = f"file://{tmp_path}" if kind == "folder" else f"s3://{bucket}/team?endpoint={minio.endpoint}&region=us-east-1"
    files = open_pulumi_folder(url)
    for key in KEPT + BACKUPS:
        files.put(key, b"{}")
    remove_backups(url, "m_v1")
    assert sorted(entry.key for entry in files.entries()) == KEPT
