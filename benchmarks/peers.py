"""The environment of the programs that Slipway is measured against. They pin other versions than Slipway does."""

import subprocess
import sys
from pathlib import Path

from filelock import FileLock

ENVIRONMENT = Path(__file__).parent.parent / ".venv-peers"

_TORCH = "torch==2.13.0"
_PEER = "llmcompressor==0.15.0"
_ALL = [_TORCH, _PEER, "lm_eval[api]==0.4.13"]


def peers_python() -> Path:
    """The Python that has llmcompressor and lm-evaluation-harness. The first call installs them."""
    python, done = ENVIRONMENT / "bin" / "python", ENVIRONMENT / "installed.txt"
    ENVIRONMENT.mkdir(exist_ok=True)
    with FileLock(ENVIRONMENT / "install.lock"):
        if not done.exists() or done.read_text() != " ".join(_ALL):
            print(f"Installing {', '.join(_ALL)} into {ENVIRONMENT.name} ...", file=sys.stderr)
            subprocess.run([sys.executable, "-m", "venv", ENVIRONMENT], check=True)
            # torch goes first, or the peer's own range would choose it.
            for packages in ([_TORCH], _ALL):
                subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True, stdout=sys.stderr)
            done.write_text(" ".join(_ALL))
    return python


def peer_name() -> str:
    return _PEER.replace("==", " ")


def peer_command(source: Path, dest: Path, profile: str, route: str = "oneshot", group: int = 128) -> list[str]:
    """Quantizes a folder with llmcompressor. Its last line of output is the seconds that it took after its imports."""
    script = Path(__file__).with_name("peers_quantize.py")
    # -P keeps the script's folder, and so Slipway's modules, off the peer's path.
    return [str(part) for part in (peers_python(), "-P", script, source, dest, profile, route, group)]
