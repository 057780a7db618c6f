/* The CPU kernels of the embedded engine. They need AVX2, FMA and F16C, which module.c checks at run time, and use
   AVX-512 with VNNI where there is that too. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Names as plain as these must not bind to those of another library in the process. */
#pragma GCC visibility push(hidden)

#if defined(__x86_64__) && defined(__GNUC__)
#define HAVE_KERNELS 1
#endif

/* A matrix is stored in panels of this many rows, column by column, so that one pass reads it in order. */
enum { PANEL = 16 };
/* The most int8 x int16 products that an int32 can sum. */
enum { LONGEST_BLOCK = 512 };

typedef enum { INT8, BF16, F16, F32 } Format;

typedef struct {
    const char *panels;  /* floats: [panel][column][PANEL]; INT8: [panel][column / 2][PANEL][2] */
    const float *scales; /* [panel][block][PANEL], or NULL; floats have one block */
    const float *bias;   /* [row], or NULL */
    Format format;
    size_t rows, columns, block;
} Matrix;

/* One layer's keys and values for some sequences, each head laid out as the two matrices that attention multiplies. */
typedef struct {
    float *keys;   /* [sequence][head][capacity / PANEL][width][PANEL] */
    float *values; /* [sequence][head][width / PANEL][capacity][PANEL] */
    size_t capacity;
} Cache;

/* Some tokens' queries, keys and values, side by side in each row. */
typedef struct {
    float *rows;
    size_t tokens, heads, kv_heads, width;
} Heads;

typedef struct {
    const float *table;                 /* [position][cosines, sines] */
    const float *query_norm, *key_norm; /* or NULL */
    float epsilon;
} Rotation;

/* Which tokens these are. A prompt's follow each other from `position`. Candidates' all stand at `position`, which
   is `step` tokens after the prompt. */
typedef struct {
    size_t position, step;
    const int32_t *candidates; /* NULL for a prompt */
} Place;

/* Some tokens times panels that lie `apart` bytes from each other. INT8 takes `rounded`, and the others `input`. */
typedef struct {
    Format format;
    const char *weights;
    const float *scales;
    size_t apart, depth, block;
    const float *input, *input_scales;
    const int16_t *rounded;
    size_t tokens, input_stride;
    float *output;
    size_t output_stride;
    bool accumulate;
} Panels;

extern bool is_wide;
bool can_be_wide(void);
void multiply_wide(Panels first, size_t panels);

typedef void (*Task)(const void *context, size_t index);
void pool_grow(size_t threads);
void pool_run(Task task, const void *context, size_t count);

/* Those that return bool give false when memory runs out. */
void pack(const char *source, size_t rows, size_t units, size_t unit_bytes, bool offset, char *panels);
bool linear(const Matrix *matrix, const float *input, size_t tokens, float *output, bool accumulate);
void rms_norm(const float *input, const float *weight, float epsilon, size_t tokens, size_t width, float *output);
void swiglu(const float *input, size_t tokens, size_t width, float *output);
float log_sum_exp(const float *values, size_t count);
void rotate_and_store(const Heads *heads, const Rotation *rotation, const Place *place, const Cache *cache);
bool attend(const Heads *heads, const Place *place, const Cache *prompt, const Cache *own, float *output);

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t pieces(size_t total, size_t each) { return (total + each - 1) / each; }
static inline size_t format_bytes(Format format) { return format == INT8 ? 1 : format == F32 ? 4 : 2; }

#pragma GCC visibility pop
