"""`python -m tests.released.freeze names|home` has a release write its frozen files. Today's code never does."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from storage.store import open_store
from tests.released.release import COMMIT, ROOT, SECOND_COMMIT, install_release
from tests.released.upgrade import before_the_upgrade
from tests.support.checkpoints import tiny_checkpoint, tiny_classifier
from tests.support.hub import running_hub
from tests.support.slipway import Slipway

HERE = Path(__file__).parent
# That of format_1_resources.json, so that the home and the state describe one stack.
SUBMISSION = "model_repo: acme/tiny\nreward_repo: acme/judge\nsubmission_id: m_v1\nprofile: w8a8\n"
# Pulumi's and MinIO's own formats.
_FOREIGN = re.compile(r"(state/\.pulumi|s3/data|s3/certs)/.*")
_NOT_KEPT = re.compile(r"locks/.*|s3/minio\.log|stacks/[^/]*/cache/.*")


def freeze_names(release, _folder):
    listing = subprocess.check_output([release.python, "-P", HERE / "names.py"])
    (HERE / "documented_names.tsv").write_bytes(listing)


def freeze_home(release, folder):
    """With `m_v1` deployed, `m_v2` failed and `m_v3` torn down."""
    with running_hub() as hub, Slipway(folder, HF_ENDPOINT=hub.url) as slipway, before_the_upgrade(release, slipway):
        hub.publish("acme/tiny", tiny_checkpoint(folder / "tiny"))
        hub.publish("acme/judge", tiny_classifier(folder / "judge"))
        (folder / "m_v1.yaml").write_text(SUBMISSION)
        outputs = slipway.json("up", "m_v1.yaml")
        manifest = open_store(outputs["model_uri"], slipway.s3()).get("slipway-manifest.json")
        slipway.stand_in_predictor("status:500")
        slipway.run("up", slipway.submission("acme/tiny", "m_v2", developer_uid="dev-2"), code=1)
        slipway.stand_in_predictor()
        slipway.run("up", slipway.submission("acme/tiny", "m_v3", developer_uid="dev-3"))
        slipway.run("destroy", "m_v3")
        text = _listing(slipway.home.root)
    assert not [path for path in (folder, ROOT, sys.prefix, sys.base_prefix) if str(path) in text]
    (HERE / "format_1_home.json").write_text(text)
    (HERE / "format_1_manifest.json").write_bytes(manifest)


def _listing(home):
    """Each file and its text, one a line, with placeholders for what is this machine's. Null is a text left out."""
    files = {}
    for path in sorted(path for path in home.rglob("*") if path.is_file()):
        name = path.relative_to(home).as_posix()
        if foreign := _FOREIGN.fullmatch(name):
            files[f"{foreign[1]}/"] = None
        else:
            files[name] = None if _NOT_KEPT.fullmatch(name) else path.read_text()
    files |= {name: f"frozen-{name.removeprefix('secrets/')}" for name in files if name.startswith("secrets/")}
    (stack,) = (home / "stacks").iterdir()
    placeholders = {
        str(home): "@HOME@",
        stack.suffix[1:]: "@BACKEND@",
        files["s3/port"]: "@S3_PORT@",
        files[f"stacks/{stack.name}/route.port"]: "@ROUTE_PORT@",
        files[f"stacks/{stack.name}/route.upstream"].rpartition(":")[2]: "@PREDICTOR_PORT@",
    }
    text = json.dumps(files, indent=0) + "\n"
    for value, placeholder in placeholders.items():
        text = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", placeholder, text)
    return text


if __name__ == "__main__":
    writers = {"names": (freeze_names, SECOND_COMMIT), "home": (freeze_home, COMMIT)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=writers)
    write, commit = writers[parser.parse_args().what]
    import tests.conftest  # noqa: F401  (it hides the user's own cloud and Pulumi login)

    with tempfile.TemporaryDirectory() as scratch:
        write(install_release(scratch, commit), Path(scratch).resolve())
