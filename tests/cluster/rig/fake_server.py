"""The stand-in predictor or engine on a pod's own loopback address: `BEHAVIOUR ADDRESS PORT`."""

import json
import os
import socket
import sys

from tests.support.fake_predictor import FakePredictor

if __name__ == "__main__":
    behaviour, address, port = sys.argv[1:]
    config = json.loads(os.environ.get("SLIPWAY_PREDICTOR") or os.environ["SLIPWAY_ENGINE"])
    config.setdefault("revision", "none")
    listener = socket.create_server((address, int(port)))
    print(f"serving revision {config['revision']}", flush=True)
    FakePredictor(
        behaviour, config["name"], config["revision"], os.environ.get("SLIPWAY_API_KEY"), listener
    ).serve_forever()
