"""Finds external programs such as Pulumi and MinIO: on PATH, or else fetched once from conda-forge into the cache."""

import asyncio
import shutil
import sys
from pathlib import Path

from filelock import FileLock

from storage.cache import cache_folder
from submission.disk import disk_full_error, is_full, mentions_no_space
from submission.errors import SlipwayError

# Each program's conda-forge packages, at the releases that the tests run.
PACKAGES = {"pulumi": ("pulumi-core 3.125.*", "pulumi-sdk-python 3.125.*"), "minio": ("minio-server 2025.01.20.*",)}


def find_tool(program: str, *packages: str) -> Path:
    """Returns the program's path. For one not in `PACKAGES`, give its conda-forge packages as `NAME [VERSION]`."""
    if found := shutil.which(program):
        return Path(found)
    packages = packages or PACKAGES[program]
    prefix = cache_folder() / "tools" / packages[0].split()[0]
    if not _is_installed(prefix, packages):
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{prefix}.lock"):
            if not _is_installed(prefix, packages):
                _fetch(program, packages, prefix)
                (prefix / ".finished").touch()
    return prefix / "bin" / program


def _is_installed(prefix: Path, packages: tuple[str, ...]) -> bool:
    """Returns whether these versions are installed. An earlier Slipway may have fetched others."""
    patterns = [
        f"conda-meta/{name}-{version or '*'}-*.json" for name, _, version in (p.partition(" ") for p in packages)
    ]
    return (prefix / ".finished").exists() and all(any(prefix.glob(pattern)) for pattern in patterns)


def _fetch(program: str, packages: tuple[str, ...], prefix: Path) -> None:
    from rattler import Gateway, VirtualPackage, install, solve

    downloads = prefix.with_name(f"{prefix.name}.downloads")

    async def fetch() -> None:
        gateway = Gateway(cache_dir=downloads / "index")
        records = await solve(["conda-forge"], list(packages), gateway, virtual_packages=VirtualPackage.detect())
        # The programs are static. Their dependencies are skipped, since they include a Python that would hide ours.
        wanted = {package.split()[0] for package in packages}
        programs = [record for record in records if record.name.normalized in wanted]
        await install(programs, prefix, cache_dir=downloads / "packages", show_progress=False)

    print(f"Fetching {program} from conda-forge into {prefix} (only this once)", file=sys.stderr, flush=True)
    shutil.rmtree(prefix, ignore_errors=True)
    try:
        asyncio.run(fetch())
    except Exception as error:  # rattler's errors share no base class
        is_out_of_space = is_full(prefix) or mentions_no_space(str(error))
        shutil.rmtree(prefix, ignore_errors=True)
        if is_out_of_space:
            raise disk_full_error(prefix, f"{program} could not be fetched into it.") from None
        raise SlipwayError(f"{program} is not on PATH, and conda-forge's could not be fetched: {error}") from None
    finally:
        shutil.rmtree(downloads, ignore_errors=True)
