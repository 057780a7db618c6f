"""The entry point of `python -m quantize SOURCE DEST`."""

import os
import sys

from quantize.command import main, stop_on_signals

if __name__ == "__main__":
    stop_on_signals()
    status = main(sys.argv[1:])
    sys.stderr.flush()
    # A normal exit would wait for every thread, and after a failure one may hang in a read.
    os._exit(status)
