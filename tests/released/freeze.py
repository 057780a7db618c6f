"""`python -m tests.released.freeze names` has the release write its frozen file again. Only the release ever does."""

import argparse
import subprocess
import tempfile
from pathlib import Path

from tests.released.release import install_release

HERE = Path(__file__).parent


def freeze_names(release, _folder):
    listing = subprocess.check_output([release.python, "-P", HERE / "names.py"])
    (HERE / "format_1_names.tsv").write_bytes(listing)


if __name__ == "__main__":
    writers = {"names": freeze_names}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=writers)
    write = writers[parser.parse_args().what]
    with tempfile.TemporaryDirectory() as scratch:
        write(install_release(scratch), Path(scratch))
