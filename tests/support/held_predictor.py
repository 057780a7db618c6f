"""The stand-in predictor as a local stack runs it, steered through a folder, so that a test can hold a stage open.

`behaviour` is its script. While `hold` names a step (`engine`, `ready`, `predict` or `exit`) it waits there, and
creates `held`. It also stands in for the engine, which does nothing but be ready.
"""

import os
import signal
import sys
import time
from pathlib import Path


def main(folder):
    sys.path.insert(0, str(Path(__file__).parent))
    import fake_predictor

    def pass_through(step):
        while (folder / "hold").read_text() == step:
            (folder / "held").touch()
            time.sleep(0.05)

    class Handler(fake_predictor.Handler):
        def do_GET(self):
            if self.path in ("/healthz", "/state"):
                return self.send(200, {})
            pass_through("engine" if self.path.startswith("/ready") else "ready")
            return super().do_GET()

        def do_POST(self):
            pass_through("predict")
            super().do_POST()

    def leave(*_):
        pass_through("engine exit" if "--as-engine" in sys.argv else "exit")
        os._exit(0)

    signal.signal(signal.SIGTERM, leave)
    fake_predictor.Handler = Handler
    sys.argv += ["--behaviour", (folder / "behaviour").read_text()]
    fake_predictor.main()
