"""The numbers by which both implementations of the arithmetic know types and codes. `kernels.c` repeats them."""

BF16, F16, F32 = range(3)
INT8, PACKED8, PACKED4, FP8 = range(4)

DTYPES = {"BF16": BF16, "F16": F16, "F32": F32}
CODES = {"int8": INT8, "packed8": PACKED8, "packed4": PACKED4, "fp8": FP8}

# The columns that a merge works on at a time.
TILE = 32
