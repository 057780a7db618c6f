"""Runs a command beside stand-ins for KServe's controller and Pulumi's plugin, on a throw-away cluster without them.

    python -m tests.live.stand_ins KUBECONFIG DOWNLOADER_IMAGE make test-live KUBECONFIG=… PLATFORM=…

The image's `python` must have kserve-storage, and the kubeconfig a token. KServe's kinds stay in the cluster.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.cluster.rig import kinds, kserve, plugin
from tests.cluster.rig.client import Client

if __name__ == "__main__":
    kubeconfig, downloader, *command = sys.argv[1:]
    admin = Client.of_kubeconfig(kubeconfig)
    kinds.install(admin, kinds.KSERVE)
    with tempfile.TemporaryDirectory() as folder, kserve.KServe(admin, downloader):
        variables = {
            "PATH": f"{plugin.install(Path(folder))}{os.pathsep}{os.environ['PATH']}",
            "PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION": "true",
        }
        sys.exit(subprocess.call(command, env=os.environ | variables))
