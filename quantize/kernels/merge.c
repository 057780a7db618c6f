/* Adds a LoRA's B @ A to a block of weights in place, with the same bits as `add_product` in numpy_kernels.py. */
#include "numbers.h"

typedef float Eight __attribute__((vector_size(32), aligned(4), may_alias));
enum { VECTORS = LANES / 8 };

typedef struct {
    uint8_t *block;
    const float *left, *right;
    size_t rows, columns, rank;
} Merge;

/* Returns the bits of the nearest number of the dtype, or of infinity beyond its range. */
INLINE uint32_t nearest(float value, int dtype) {
    uint32_t bits = to_bits(value);
    if (dtype != F16) return dtype == BF16 ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : bits;
    int32_t size = bits & 0x7FFFFFFF;
    uint32_t subnormal = to_bits(from_bits(size) + 0.5f) - to_bits(0.5f);
    uint32_t normal = ((uint32_t)size - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    return (size >= 143 << 23 ? 0x7C00 : size < 113 << 23 ? subnormal : normal) | (bits >> 16 & 0x8000);
}

INLINE void add_to(uint8_t *restrict weights, const float *restrict sums, size_t count, int dtype) {
#pragma GCC unroll 1 /* unrolled, it is no longer vectorized */
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = nearest(to_float(load(weights, i, dtype), dtype) + sums[i], dtype);
        if (dtype == F32)
            ((any32 *)weights)[i] = bits;
        else
            ((any16 *)weights)[i] = bits;
    }
}

/* Works on two rows, whose sums fill eight registers, and one tile of `right`, which stays in the L1 cache. */
INLINE void merge(Merge job, int dtype) {
    for (size_t column = 0; column < job.columns; column += LANES) {
        const Eight *tile = (const Eight *)(job.right + column * job.rank);
        for (size_t row = 0; row < job.rows; row += 2) {
            const size_t count = job.rows - row < 2 ? 1 : 2;
            const float *first = job.left + row * job.rank, *second = first + (count - 1) * job.rank;
            Eight upper[VECTORS] = {0}, lower[VECTORS] = {0};
            for (size_t term = 0; term < job.rank; term++)
                for (int i = 0; i < VECTORS; i++) {
                    upper[i] += first[term] * tile[term * VECTORS + i];
                    lower[i] += second[term] * tile[term * VECTORS + i];
                }
            float sums[2][LANES];
            for (int i = 0; i < VECTORS; i++) ((Eight *)sums[0])[i] = upper[i], ((Eight *)sums[1])[i] = lower[i];
            for (size_t n = 0; n < count; n++) {
                uint8_t *weights = job.block + ((row + n) * job.columns + column) * width(dtype);
                if (column + LANES <= job.columns)
                    add_to(weights, sums[n], LANES, dtype);
                else
                    add_to(weights, sums[n], job.columns - column, dtype);
            }
        }
    }
}

INLINE void by_type(Merge job, int dtype) {
    dtype == BF16 ? merge(job, BF16) : dtype == F16 ? merge(job, F16) : merge(job, F32);
}

static void on_baseline(Merge job, int dtype) { by_type(job, dtype); }
#ifdef __x86_64__
__attribute__((target("avx2"))) static void on_avx2(Merge job, int dtype) { by_type(job, dtype); }
#endif

PyObject *add_product(PyObject *module, PyObject *arguments) {
    Py_buffer block, left, right;
    Py_ssize_t columns;
    int dtype, baseline = 0;
    if (!PyArg_ParseTuple(arguments, "O&inO&O&|p", bytes_out, &block, &dtype, &columns, floats_in, &left, floats_in,
                          &right, &baseline))
        return NULL;
    int fits = has_dtype(&block, dtype) && columns > 0 && columns <= block.len && left.ndim == 2 && right.ndim == 3;
    Py_ssize_t size = width(dtype), padded = fits ? (columns + LANES - 1) / LANES * LANES : 1;
    Py_ssize_t rows = fits ? block.len / size / columns : 0, rank = fits ? left.shape[1] : 0;
    fits = fits && block.len == rows * columns * size && left.shape[0] == rows && right.shape[0] == padded / LANES &&
           right.shape[1] == rank && right.shape[2] == LANES;
    if (fits) {
        void (*implementation)(Merge, int) = on_baseline;
#ifdef __x86_64__
        if (!baseline && __builtin_cpu_supports("avx2")) implementation = on_avx2;
#endif
        PyThreadState *state = PyEval_SaveThread();
        implementation((Merge){block.buf, left.buf, right.buf, rows, columns, rank}, dtype);
        PyEval_RestoreThread(state);
    } else {
        size_error();
    }
    PyBuffer_Release(&block);
    PyBuffer_Release(&left);
    PyBuffer_Release(&right);
    return fits ? Py_NewRef(Py_None) : NULL;
}
