"""A stand-in for `nvidia-smi`, which prints what the real one does for Slipway's query."""

import os


def stand_in_gpus(folder, *gpus):
    """Each GPU is its name, its GiB and perhaps the GiB that other programs use. Returns the variables to run with."""
    rows = [
        f"{index}, GPU-{index}a2b, NVIDIA {name}, {int(total * 1024)}, {int((total - sum(used)) * 1024)}, 9.0"
        for index, (name, total, *used) in enumerate(gpus)
    ]
    (path := folder / "gpu-tools" / "nvidia-smi").parent.mkdir(exist_ok=True)
    path.write_text("#!/bin/sh\n" + "".join(f"echo '{row}'\n" for row in rows))
    path.chmod(0o755)
    return {"PATH": f"{path.parent}:{os.environ['PATH']}"}
