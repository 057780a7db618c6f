"""The optional native kernels. Without a C compiler the install still succeeds, and Python code does their work.

With SLIPWAY_REQUIRE_KERNELS=1, an install that cannot compile them fails with the compiler's message.
"""

import os
from pathlib import Path

from setuptools import Extension, setup


def kernels(package: str, *flags: str) -> list[Extension]:
    sources = sorted(str(path) for path in Path(package).rglob("*.c"))
    if not sources:
        return []
    # No contraction: a fused multiply-add rounds differently, and an artifact's bytes must not depend on the compiler.
    compile_flags = ["-O3", "-ffp-contract=off", *flags]
    return [
        Extension(
            f"{package}._kernels",
            sources,
            depends=sorted(str(path) for path in Path(package).rglob("*.h")),
            extra_compile_args=compile_flags,
            extra_link_args=list(flags),
            optional=os.environ.get("SLIPWAY_REQUIRE_KERNELS") != "1",
        )
    ]


setup(ext_modules=[*kernels("quantize"), *kernels("serving", "-pthread")])
