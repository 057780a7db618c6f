/* Converters from Python arrays to kernel arguments. A wrong dtype, or an unaligned array, raises TypeError. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <string.h>

/* `types` are format letters of the struct module. numpy prefixes `=` to the letter of an unaligned array. */
static bool has_type(const Py_buffer *array, const char *types) {
    return array->format && strlen(array->format) == 1 && strchr(types, array->format[0]);
}

/* A converter for PyArg_ParseTuple's `O&`, which calls it again without an object if a later argument fails. */
static int acquire(PyObject *object, Py_buffer *array, int flags, const char *types, const char *name) {
    if (!object) return PyBuffer_Release(array), 1;
    if (PyObject_GetBuffer(object, array, flags | PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) < 0) return 0;
    if (has_type(array, types)) return Py_CLEANUP_SUPPORTED;
    PyErr_Format(PyExc_TypeError, "an array has the format '%s', but must be aligned %s", array->format, name);
    PyBuffer_Release(array);
    return 0;
}

#define WEIGHTS "bBHef", "int8, uint8, bfloat16's bits, float16 or float32"
static int floats_in(PyObject *object, void *array) { return acquire(object, array, 0, "f", "float32"); }
static int floats_out(PyObject *object, void *array) { return acquire(object, array, PyBUF_WRITABLE, "f", "float32"); }
static int integers_in(PyObject *object, void *array) { return acquire(object, array, 0, "i", "int32"); }
static int weights_in(PyObject *object, void *array) { return acquire(object, array, 0, WEIGHTS); }
static int weights_out(PyObject *object, void *array) { return acquire(object, array, PyBUF_WRITABLE, WEIGHTS); }

static size_t items(const Py_buffer *array) { return (size_t)(array->len / array->itemsize); }
static size_t width_of(const Py_buffer *array) { return array->ndim ? (size_t)array->shape[array->ndim - 1] : 0; }
static bool is_row(const Py_buffer *array, size_t width) { return array->ndim == 1 && width_of(array) == width; }

/* Returns the number of rows of `width` in an array, or 0 if it has another shape. */
static size_t rows_of(const Py_buffer *array, size_t width) {
    return width && array->ndim <= 2 && width_of(array) == width ? items(array) / width : 0;
}
