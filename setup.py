"""Builds the optional C kernels. Without a C compiler the install still succeeds, and Python code does their work.

With SLIPWAY_REQUIRE_KERNELS=1, an install that cannot compile them fails with the compiler's message.
"""

import os
from pathlib import Path

from setuptools import Extension, setup


def extension(package: str, *flags: str) -> Extension:
    return Extension(
        f"{package}._kernels",
        sorted(str(path) for path in Path(package).rglob("*.c")),
        depends=sorted(str(path) for path in Path(package).rglob("*.h")),
        # A fused multiply-add rounds differently, and an artifact's bytes must not depend on the compiler.
        extra_compile_args=["-O3", "-ffp-contract=off", *flags],
        extra_link_args=list(flags),
        optional=os.environ.get("SLIPWAY_REQUIRE_KERNELS") != "1",
    )


setup(ext_modules=[extension("quantize"), extension("serving", "-pthread")])
