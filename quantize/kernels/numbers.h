/* Code that the kernels share: the weights' dtypes, their conversion to float, and argument checks. */
#if defined(__GNUC__) && !defined(__clang__)
/* The first lets a comparison become a select, and the second keeps sums in registers. Neither changes a value. */
#pragma GCC optimize("no-trapping-math", "no-tree-loop-distribute-patterns")
#endif

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <float.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define LANES 32
#define TILE 4096
#define EACH_LANE for (int i = 0; i < LANES; i++)

/* These match __init__.py. */
enum { BF16, F16, F32 };
enum { INT8, PACKED8, PACKED4, FP8 };

typedef uint16_t __attribute__((aligned(1), may_alias)) any16;
typedef uint32_t __attribute__((aligned(1), may_alias)) any32;

INLINE size_t width(int dtype) { return dtype == F32 ? 4 : 2; }

INLINE float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

INLINE uint32_t to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return bits;
}

INLINE uint32_t load(const uint8_t *source, size_t i, int dtype) {
    return dtype == F32 ? ((const any32 *)source)[i] : ((const any16 *)source)[i];
}

/* Converts the bits of a finite number. */
INLINE float to_float(uint32_t bits, int dtype) {
    if (dtype != F16) return from_bits(dtype == BF16 ? bits << 16 : bits);
    int32_t size = bits & 0x7FFF;
    uint32_t normal = (size << 13) + (112u << 23), subnormal = to_bits((float)size * 0x1p-24f);
    return from_bits((size < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}

/* Converters for PyArg_ParseTuple's `O&`. Weights are bytes, whose type is another argument. */
static inline int take(PyObject *object, Py_buffer *buffer, int flags, const char *format, const char *name) {
    if (!object) return PyBuffer_Release(buffer), 1;
    if (PyObject_GetBuffer(object, buffer, flags | PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) < 0) return 0;
    if (!strcmp(buffer->format, format)) return Py_CLEANUP_SUPPORTED;
    PyErr_Format(PyExc_TypeError, "a buffer has the format '%s', but must be %s", buffer->format, name);
    PyBuffer_Release(buffer);
    return 0;
}
static inline int bytes_in(PyObject *object, void *buffer) { return take(object, buffer, 0, "B", "bytes"); }
static inline int bytes_out(PyObject *object, void *buffer) { return take(object, buffer, PyBUF_WRITABLE, "B", "bytes"); }
static inline int floats_in(PyObject *object, void *buffer) { return take(object, buffer, 0, "f", "aligned float32"); }

static inline int has_dtype(const Py_buffer *buffer, int dtype) {
    return dtype >= BF16 && dtype <= F32 && buffer->len % width(dtype) == 0;
}

static inline PyObject *size_error(void) { return PyErr_Format(PyExc_ValueError, "the buffers do not fit each other"); }

PyObject *add_product(PyObject *module, PyObject *arguments);
