/* The Python module `serving._kernels`, documented in _kernels.pyi. Every type and shape is checked here, so that a
   wrong one raises an exception and never causes a stray write. */
#include "arrays.h"
#include "kernels.h"

#ifdef HAVE_KERNELS
#include <cpuid.h>

static PyObject *supported(PyObject *self, PyObject *unused) {
    unsigned a, b, c, d;
    bool f16c = __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C;
    return PyBool_FromLong(f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"));
}

static const void *or_null(const Py_buffer *buffer) { return buffer->len ? buffer->buf : NULL; }
static bool in_panels(size_t count) { return count > 0 && count % PANEL == 0; }
static bool is_absent_or_row(const Py_buffer *buffer, size_t width) { return !buffer->len || is_row(buffer, width); }

static PyObject *finish(bool fits, bool had_memory, Py_buffer *buffers, size_t count) {
    for (size_t i = 0; i < count; i++) PyBuffer_Release(&buffers[i]);
    if (!fits) return PyErr_Format(PyExc_ValueError, "the arrays' shapes or types do not fit together");
    if (!had_memory) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

/* Evaluates `work` without the GIL if the sizes fit, and returns from the calling function. */
#define RUN(fits, work, buffers)                                                     \
    do {                                                                             \
        bool sizes_fit = (fits), had_memory = true;                                  \
        if (sizes_fit) {                                                             \
            Py_BEGIN_ALLOW_THREADS had_memory = (work);                              \
            Py_END_ALLOW_THREADS                                                     \
        }                                                                            \
        return finish(sizes_fit, had_memory, buffers, sizeof buffers / sizeof *buffers); \
    } while (0)

static PyObject *py_use_threads(PyObject *self, PyObject *args) {
    unsigned threads;
    if (!PyArg_ParseTuple(args, "I", &threads)) return NULL;
    pool_grow(threads);
    Py_RETURN_NONE;
}

static PyObject *py_use_avx512(PyObject *self, PyObject *wanted) {
    use_avx512 = wanted == Py_True && has_avx512();
    return PyBool_FromLong(use_avx512);
}

static PyObject *py_pack(PyObject *self, PyObject *args) {
    enum { SOURCE, PANELS, COUNT };
    Py_buffer b[COUNT];
    unsigned rows, unit;
    if (!PyArg_ParseTuple(args, "O&IIO&", weights_in, &b[SOURCE], &rows, &unit, weights_out, &b[PANELS])) return NULL;
    size_t columns = width_of(&b[SOURCE]), size = b[SOURCE].itemsize;
    RUN(in_panels(rows) && unit == (size == 1 ? 2 : size) && columns * size % unit == 0 &&
            rows_of(&b[SOURCE], columns) == rows && rows_of(&b[PANELS], columns) == rows &&
            has_type(&b[PANELS], size == 1 ? "b" : b[SOURCE].format),
        (pack(b[SOURCE].buf, rows, columns * size / unit, unit, has_type(&b[SOURCE], "B"), b[PANELS].buf), true), b);
}

static const char *const TYPES[] = {[INT8] = "b", [BF16] = "H", [F16] = "e", [F32] = "f"};

/* Returns the unscaled matrix of floats in a buffer. It has no rows if the buffer holds anything else. */
static Matrix float_matrix(const Py_buffer *buffer) {
    size_t columns = width_of(buffer);
    for (Format format = BF16; format <= F32; format++)
        if (has_type(buffer, TYPES[format]))
            return (Matrix){buffer->buf, NULL, NULL, format, rows_of(buffer, columns), columns, columns};
    return (Matrix){0};
}

static bool lora_fits(const Lora *lora, const Py_buffer *offsets, const Matrix *m) {
    if (!in_panels(lora->a.rows) || lora->a.columns != m->columns || lora->b.rows != m->rows ||
        !is_row(offsets, m->rows / PANEL))
        return false;
    for (size_t panel = 0; panel < m->rows / PANEL; panel++)
        if (lora->offsets[panel] < 0 || lora->offsets[panel] + lora->b.columns > lora->a.rows) return false;
    return true;
}

static PyObject *py_linear(PyObject *self, PyObject *args) {
    enum { PANELS, SCALES, BIAS, INPUT, OUTPUT, LORA_A, LORA_B, OFFSETS, COUNT };
    Py_buffer b[COUNT] = {0};
    unsigned format, rows, columns, block;
    int accumulate;
    if (!PyArg_ParseTuple(args, "(O&O&O&IIII)O&O&p|(O&O&O&)", weights_in, &b[PANELS], floats_in, &b[SCALES], floats_in,
                          &b[BIAS], &format, &rows, &columns, &block, floats_in, &b[INPUT], floats_out, &b[OUTPUT],
                          &accumulate, weights_in, &b[LORA_A], weights_in, &b[LORA_B], integers_in, &b[OFFSETS]))
        return NULL;
    Matrix m = {b[PANELS].buf, or_null(&b[SCALES]), or_null(&b[BIAS]), format, rows, columns, block};
    Lora lora = {float_matrix(&b[LORA_A]), float_matrix(&b[LORA_B]), b[OFFSETS].buf};
    bool has_lora = b[LORA_A].obj;
    size_t tokens = rows_of(&b[INPUT], columns);
    bool scales_fit = format == INT8 ? in_panels(block) && block <= MAX_BLOCK &&
                                           items(&b[SCALES]) == m.rows * ceil_div(columns, block)
                                     : !m.scales || items(&b[SCALES]) == rows;
    RUN(format <= F32 && has_type(&b[PANELS], TYPES[format]) && in_panels(rows) && in_panels(columns) && tokens &&
            rows_of(&b[OUTPUT], rows) == tokens && rows_of(&b[PANELS], columns) == rows && scales_fit &&
            is_absent_or_row(&b[BIAS], rows) && (!has_lora || lora_fits(&lora, &b[OFFSETS], &m)),
        linear(&m, has_lora ? &lora : NULL, b[INPUT].buf, tokens, b[OUTPUT].buf, accumulate), b);
}

static PyObject *py_rms_norm(PyObject *self, PyObject *args) {
    enum { INPUT, WEIGHT, OUTPUT, COUNT };
    Py_buffer b[COUNT];
    float epsilon;
    if (!PyArg_ParseTuple(args, "O&O&fO&", floats_in, &b[INPUT], floats_in, &b[WEIGHT], &epsilon, floats_out, &b[OUTPUT]))
        return NULL;
    size_t width = width_of(&b[WEIGHT]), tokens = rows_of(&b[INPUT], width);
    RUN(in_panels(width) && is_row(&b[WEIGHT], width) && tokens && rows_of(&b[OUTPUT], width) == tokens,
        (rms_norm(b[INPUT].buf, b[WEIGHT].buf, epsilon, tokens, width, b[OUTPUT].buf), true), b);
}

static PyObject *py_swiglu(PyObject *self, PyObject *args) {
    enum { INPUT, OUTPUT, COUNT };
    Py_buffer b[COUNT];
    unsigned width;
    if (!PyArg_ParseTuple(args, "O&IO&", floats_in, &b[INPUT], &width, floats_out, &b[OUTPUT])) return NULL;
    size_t tokens = rows_of(&b[OUTPUT], width);
    RUN(in_panels(width) && tokens && rows_of(&b[INPUT], 2 * (size_t)width) == tokens,
        (swiglu(b[INPUT].buf, tokens, width, b[OUTPUT].buf), true), b);
}

static PyObject *py_log_sum_exp(PyObject *self, PyObject *args) {
    Py_buffer values;
    if (!PyArg_ParseTuple(args, "O&", floats_in, &values)) return NULL;
    if (values.ndim != 1 || !values.len) return finish(false, true, &values, 1);
    float result = log_sum_exp(values.buf, items(&values));
    PyBuffer_Release(&values);
    return PyFloat_FromDouble(result);
}

/* A cache is one buffer: all keys, and then all values. */
static Cache cache_in(const Py_buffer *buffer, const Heads *h, size_t sequences) {
    size_t each;
    bool fits = !__builtin_mul_overflow(2 * sequences, h->kv_heads * h->width, &each) && each &&
                items(buffer) % each == 0 && buffer->ndim && buffer->shape[0] == 2 && in_panels(items(buffer) / each);
    return (Cache){buffer->buf, (float *)buffer->buf + items(buffer) / 2, fits ? items(buffer) / each : 0};
}

static bool positions_fit(const Positions *p, const Heads *h, const Cache *prompt, const Cache *own, size_t sequences) {
    if (!p->candidates) return p->position + h->tokens <= prompt->capacity;
    for (size_t token = 0; token < h->tokens; token++)
        if ((size_t)p->candidates[token] >= sequences) return false;
    return p->step < own->capacity && p->step < p->position && p->position - p->step <= prompt->capacity;
}

/* Stores every token, and attends for as many of the last as the output has rows. */
static bool store_and_attend(Heads h, const Rotation *rotation, Positions pos, const Cache *prompt, const Cache *own,
                             float *output, size_t wanted) {
    rotate_and_store(&h, rotation, &pos, pos.candidates ? own : prompt);
    size_t skipped = h.tokens - wanted;
    h.rows += skipped * (h.heads + 2 * h.kv_heads) * h.width;
    h.tokens = wanted;
    pos.position += skipped;
    return !wanted || attend(&h, &pos, prompt, own, output);
}

static PyObject *py_attention(PyObject *self, PyObject *args) {
    enum { TABLE, QUERY_NORM, KEY_NORM, CANDIDATES, ROWS, PROMPT, OWN, OUTPUT, COUNT };
    Py_buffer b[COUNT];
    unsigned heads, kv_heads, width, position, step, sequences;
    float epsilon;
    if (!PyArg_ParseTuple(args, "(IIIO&O&O&f)(IIO&I)O&O&O&O&", &heads, &kv_heads, &width, floats_in, &b[TABLE],
                          floats_in, &b[QUERY_NORM], floats_in, &b[KEY_NORM], &epsilon, &position, &step, integers_in,
                          &b[CANDIDATES], &sequences, floats_out, &b[ROWS], floats_out, &b[PROMPT], floats_out, &b[OWN],
                          floats_out, &b[OUTPUT]))
        return NULL;
    Heads h = {b[ROWS].buf, rows_of(&b[ROWS], (heads + 2 * (size_t)kv_heads) * width), heads, kv_heads, width};
    Rotation rotation = {b[TABLE].buf, or_null(&b[QUERY_NORM]), or_null(&b[KEY_NORM]), epsilon};
    Positions pos = {position, step, or_null(&b[CANDIDATES])};
    Cache prompt = cache_in(&b[PROMPT], &h, 1), own = cache_in(&b[OWN], &h, sequences);
    size_t wanted = rows_of(&b[OUTPUT], h.heads * width), end = position + (pos.candidates ? 1 : h.tokens);
    RUN(h.tokens && heads && kv_heads && heads % kv_heads == 0 && in_panels(width) && wanted <= h.tokens &&
            (!pos.candidates || (wanted == h.tokens && is_row(&b[CANDIDATES], h.tokens))) && (wanted || !b[OUTPUT].len) &&
            positions_fit(&pos, &h, &prompt, &own, sequences) && end <= rows_of(&b[TABLE], width) &&
            is_absent_or_row(&b[QUERY_NORM], width) && is_absent_or_row(&b[KEY_NORM], width),
        store_and_attend(h, &rotation, pos, &prompt, &own, b[OUTPUT].buf, wanted), b);
}
#else
static PyObject *supported(PyObject *self, PyObject *unused) { Py_RETURN_FALSE; }
#endif

static PyMethodDef methods[] = {
    {"supported", supported, METH_NOARGS, NULL},
#ifdef HAVE_KERNELS
    {"use_threads", py_use_threads, METH_VARARGS, NULL},
    {"use_avx512", py_use_avx512, METH_O, NULL},
    {"pack", py_pack, METH_VARARGS, NULL},
    {"linear", py_linear, METH_VARARGS, NULL},
    {"rms_norm", py_rms_norm, METH_VARARGS, NULL},
    {"swiglu", py_swiglu, METH_VARARGS, NULL},
    {"log_sum_exp", py_log_sum_exp, METH_VARARGS, NULL},
    {"attention", py_attention, METH_VARARGS, NULL},
#endif
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_size = -1, .m_methods = methods,
};

PyMODINIT_FUNC PyInit__kernels(void) {
#ifdef HAVE_KERNELS
    use_avx512 = has_avx512();
#endif
    return PyModule_Create(&definition);
}
