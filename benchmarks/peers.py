"""A separate virtual environment for the programs that Slipway is measured against, which pin other versions."""

import subprocess
import sys
from pathlib import Path

from filelock import FileLock

ENVIRONMENT = Path(__file__).parent.parent / ".venv-peers"

_TORCH = "torch==2.13.0"
_LLMCOMPRESSOR = "llmcompressor==0.15.0"
_REQUIREMENTS = [_TORCH, _LLMCOMPRESSOR, "lm_eval[api]==0.4.13"]


def peers_python() -> Path:
    """Returns the Python that has llmcompressor and lm-evaluation-harness. The first call installs them."""
    python, marker = ENVIRONMENT / "bin" / "python", ENVIRONMENT / "installed.txt"
    ENVIRONMENT.mkdir(exist_ok=True)
    with FileLock(ENVIRONMENT / "install.lock"):
        if not marker.exists() or marker.read_text() != " ".join(_REQUIREMENTS):
            print(f"Installing {', '.join(_REQUIREMENTS)} into {ENVIRONMENT.name} ...", file=sys.stderr)
            subprocess.run([sys.executable, "-m", "venv", ENVIRONMENT], check=True)
            # torch goes first, or the peer's own range would choose it.
            for packages in ([_TORCH], _REQUIREMENTS):
                subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True, stdout=sys.stderr)
            marker.write_text(" ".join(_REQUIREMENTS))
    return python


def peer_name() -> str:
    return _LLMCOMPRESSOR.replace("==", " ")


def peer_command(source: Path, dest: Path, profile: str, route: str = "oneshot", group: int = 128) -> list[str]:
    """Returns a command that quantizes with llmcompressor, and prints last the seconds that it took after imports."""
    script = Path(__file__).with_name("peers_quantize.py")
    # -P keeps the script's folder, and so Slipway's modules, off the peer's path.
    return [str(part) for part in (peers_python(), "-P", script, source, dest, profile, route, group)]
