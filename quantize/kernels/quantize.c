/* The quantization kernel. It gives the same bits as numpy_kernels.py, in two passes over each group of weights.
 *
 * It is plain C in runs of 32 lanes, which compilers turn into vector code; on x86 it is built a second time for AVX2.
 * Every sum is taken in a fixed order and nothing is contracted, so no compiler or processor changes a result.
 */
#include "numbers.h"

typedef struct {
    const uint8_t *source;
    uint8_t *values, *scales;
    size_t elements, group;
    double error, norm;
} Job;

typedef struct {
    uint32_t above, below;
} Extremes;

/* Returns a scale's bits in the weights' dtype. No scale is zero, or so imprecise that its row is clipped. */
INLINE uint32_t scale_bits(float scale, int dtype) {
    if (dtype != F16) {
        uint32_t bits = to_bits(scale < FLT_MIN ? FLT_MIN : scale);
        return dtype == BF16 ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : bits;
    }
    uint32_t bits = to_bits(scale);
    uint32_t nearest = scale < 0x1p-14f ? to_bits(scale + 0.5f) - to_bits(0.5f)
                                        : (bits - (112u << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
    return nearest < 0x400 ? nearest + 1 : nearest;
}

/* Returns the bits of the largest positive and negative magnitudes. Bits sort as the numbers do, with infinity
 * and NaN above all: read as signed they rank the positive numbers, and read as unsigned the negative ones. */
INLINE Extremes extremes(const uint8_t *source, size_t count, int dtype) {
    if (dtype == F32) {
        int32_t above = 0;
        uint32_t below = 0x80000000;
        for (size_t i = 0; i < count; i++) {
            uint32_t bits = load(source, i, dtype);
            above = (int32_t)bits > above ? (int32_t)bits : above;
            below = bits > below ? bits : below;
        }
        return (Extremes){above, below & 0x7FFFFFFF};
    }
    int16_t above = 0;
    uint16_t below = 0x8000;
    for (size_t i = 0; i < count; i++) {
        uint16_t bits = load(source, i, dtype);
        above = (int16_t)bits > above ? (int16_t)bits : above;
        below = bits > below ? bits : below;
    }
    return (Extremes){above, below & 0x7FFF};
}

INLINE int is_finite(Extremes ends, int dtype) {
    const uint32_t infinity = dtype == F32 ? 0x7F800000 : dtype == BF16 ? 0x7F80 : 0x7C00;
    return ends.above < infinity && ends.below < infinity;
}

INLINE float lowest(int code) { return code == FP8 ? -448 : code == PACKED4 ? -8 : -128; }
INLINE float highest(int code) { return code == FP8 ? 448 : code == PACKED4 ? 7 : 127; }

/* Rounds a quotient as a division in the weights' dtype would. A quotient of two such numbers is never a tie. */
INLINE float round_to_dtype(float exact, int dtype) {
    const uint32_t half = dtype == BF16 ? 1 << 15 : 1 << 12;
    return dtype == F32 ? exact : from_bits((to_bits(exact) + half) & -(2 * half));
}

/* Returns the nearest value and stores its byte. Adding a large number drops the low bits, rounding to even. */
INLINE float round_to_code(float exact, int code, uint8_t *byte) {
    if (code == FP8) {
        int32_t sign = to_bits(exact) & 0x80000000, size = to_bits(exact) & 0x7FFFFFFF;
        size = size > 0x43E00000 ? 0x43E00000 : size; /* 448 */
        int32_t power = size & 0x7F800000;
        power = power < 121 << 23 ? 121 << 23 : power;
        float magic = from_bits(power + (20 << 23)), sum = from_bits(size) + magic;
        *byte = ((to_bits(sum) & 0x1F) + (power >> 20) - (121 << 3)) | (uint32_t)sign >> 24;
        return from_bits(to_bits(sum - magic) | sign);
    }
    const int32_t zero = 0x4B400000, low = zero + (int)lowest(code), high = zero + (int)highest(code);
    int32_t sum = to_bits(exact + from_bits(zero));
    sum = sum < low ? low : sum;
    sum = sum > high ? high : sum;
    *byte = sum - low;
    return from_bits(sum) - from_bits(zero);
}

INLINE void quantize_lanes(const uint8_t *restrict source, uint8_t *restrict values, float scale, float *restrict error,
                           float *restrict norm, int dtype, int code) {
    uint8_t nibbles[LANES], *bytes = code == PACKED4 ? nibbles : values;
    EACH_LANE {
        float exact = to_float(load(source, i, dtype), dtype) / scale;
        float quotient = code == INT8 || code == FP8 ? round_to_dtype(exact, dtype) : exact;
        float delta = exact - round_to_code(quotient, code, bytes + i);
        error[i] += delta * delta;
        norm[i] += exact * exact;
    }
    if (code == INT8) EACH_LANE values[i] ^= 0x80;
    if (code == PACKED4) {
        uint16_t pairs[LANES / 2];
        memcpy(pairs, nibbles, LANES);
#pragma GCC unroll 1 /* unrolled, it is no longer vectorized */
        for (int i = 0; i < LANES / 2; i++) values[i] = pairs[i] | pairs[i] >> 4;
    }
}

INLINE float sum_lanes(const float *lanes) {
    float eight[8], four[4];
#pragma GCC unroll 1
    for (int i = 0; i < 8; i++) eight[i] = (lanes[i] + lanes[i + 16]) + (lanes[i + 8] + lanes[i + 24]);
#pragma GCC unroll 1
    for (int i = 0; i < 4; i++) four[i] = eight[i] + eight[i + 4];
    return (four[0] + four[2]) + (four[1] + four[3]);
}

/* Finds the scales of `count` groups, starting at `first`. Returns 0 if a weight is not finite. */
INLINE int find_scales(Job *job, size_t first, size_t count, int dtype, int code) {
    const float limit = (highest(code) - lowest(code)) / 2, limit_below = code == PACKED4 ? 8.5f : limit;
    for (size_t n = first; n < first + count; n++) {
        Extremes ends = extremes(job->source + n * job->group * width(dtype), job->group, dtype);
        if (!is_finite(ends, dtype)) return 0;
        float above = to_float(ends.above, dtype) / limit, below = to_float(ends.below, dtype) / limit_below;
        uint32_t stored = scale_bits(above > below ? above : below, dtype);
        memcpy(job->scales + n * width(dtype), &stored, width(dtype));
    }
    return 1;
}

INLINE void quantize_group(Job *job, size_t n, int dtype, int code) {
    const size_t group = job->group, whole = group / LANES * LANES, per_byte = code == PACKED4 ? 2 : 1;
    const uint8_t *source = job->source + n * group * width(dtype);
    uint8_t *values = job->values + n * group / per_byte;
    float scale = to_float(load(job->scales, n, dtype), dtype), error[LANES], norm[LANES];
    EACH_LANE error[i] = norm[i] = 0;
    for (size_t i = 0; i < whole; i += LANES)
        quantize_lanes(source + i * width(dtype), values + i / per_byte, scale, error, norm, dtype, code);
    if (whole < group) {
        uint8_t padded[LANES * 4] = {0}, rest[LANES];
        memcpy(padded, source + whole * width(dtype), (group - whole) * width(dtype));
        quantize_lanes(padded, rest, scale, error, norm, dtype, code);
        memcpy(values + whole / per_byte, rest, (group - whole) / per_byte);
    }
    job->error += sum_lanes(error) * ((double)scale * scale);
    job->norm += sum_lanes(norm) * ((double)scale * scale);
}

/* Scales are found a tile ahead of their use, so that the processor does not wait for each in turn. */
INLINE int quantize_groups(Job *shared, int dtype, int code) {
    Job job = *shared; /* a copy that no store to the buffers can alias */
    const size_t groups = job.elements / job.group, tile = 1 + TILE / job.group;
    for (size_t first = 0; first < groups; first += tile) {
        size_t count = groups - first < tile ? groups - first : tile;
        if (!find_scales(&job, first, count, dtype, code)) return 0;
        for (size_t n = first; n < first + count; n++) quantize_group(&job, n, dtype, code);
    }
    *shared = job;
    return 1;
}

/* Each pair of dtype and format gets its own loop. A job with no output only checks that the weights are finite. */
INLINE int by_code(Job *job, int dtype, int code) {
    if (!job->values) return is_finite(extremes(job->source, job->elements, dtype), dtype);
    return code == INT8      ? quantize_groups(job, dtype, INT8)
           : code == PACKED8 ? quantize_groups(job, dtype, PACKED8)
           : code == PACKED4 ? quantize_groups(job, dtype, PACKED4)
                             : quantize_groups(job, dtype, FP8);
}

INLINE int by_type(Job *job, int dtype, int code) {
    return dtype == BF16 ? by_code(job, BF16, code) : dtype == F16 ? by_code(job, F16, code) : by_code(job, F32, code);
}

static int on_baseline(Job *job, int dtype, int code) { return by_type(job, dtype, code); }
#ifdef __x86_64__
__attribute__((target("avx2"))) static int on_avx2(Job *job, int dtype, int code) { return by_type(job, dtype, code); }
#endif

static int dispatch(Job *job, int dtype, int code, int baseline) {
    int (*implementation)(Job *, int, int) = on_baseline;
#ifdef __x86_64__
    if (!baseline && __builtin_cpu_supports("avx2")) implementation = on_avx2;
#endif
    PyThreadState *state = PyEval_SaveThread();
    int finite = implementation(job, dtype, code);
    PyEval_RestoreThread(state);
    return finite;
}

static PyObject *all_finite(PyObject *module, PyObject *arguments) {
    Py_buffer source;
    int dtype;
    if (!PyArg_ParseTuple(arguments, "O&i", bytes_in, &source, &dtype)) return NULL;
    Job job = {.source = source.buf, .elements = source.len / width(dtype)};
    PyObject *result = has_dtype(&source, dtype) ? PyBool_FromLong(dispatch(&job, dtype, 0, 0)) : size_error();
    PyBuffer_Release(&source);
    return result;
}

static PyObject *quantize(PyObject *module, PyObject *arguments) {
    Py_buffer source, values, scales;
    Py_ssize_t group;
    int dtype, code, baseline = 0;
    if (!PyArg_ParseTuple(arguments, "O&iinO&O&|p", bytes_in, &source, &dtype, &code, &group, bytes_out, &values,
                          bytes_out, &scales, &baseline))
        return NULL;
    Py_ssize_t size = width(dtype), elements = source.len / size, per_byte = code == PACKED4 ? 2 : 1;
    Job job = {source.buf, values.buf, scales.buf, elements, group, 0, 0};
    PyObject *result = NULL;
    if (!has_dtype(&source, dtype) || code < INT8 || code > FP8 || group < 1 || group % per_byte || elements % group ||
        values.len != elements / per_byte || scales.len != elements / group * size)
        size_error();
    else
        result = dispatch(&job, dtype, code, baseline) ? Py_BuildValue("dd", job.error, job.norm) : Py_NewRef(Py_None);
    PyBuffer_Release(&source);
    PyBuffer_Release(&values);
    PyBuffer_Release(&scales);
    return result;
}

static PyMethodDef functions[] = {
    {"all_finite", all_finite, METH_VARARGS, "Returns whether all weights are finite."},
    {"quantize", quantize, METH_VARARGS, "See numpy_kernels.quantize. A true seventh argument turns AVX2 off."},
    {"add_product", add_product, METH_VARARGS, "See numpy_kernels.add_product. A true sixth argument turns AVX2 off."},
    {0},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "quantize._kernels", NULL, 0, functions};

PyMODINIT_FUNC PyInit__kernels(void) { return PyModule_Create(&definition); }
