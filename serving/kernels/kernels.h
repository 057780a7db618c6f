/* The CPU kernels of the embedded engine. They need AVX2, FMA and F16C, which module.c checks at run time, and use
   AVX-512 with VNNI where there is that too. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Hidden, so that these generic names do not bind to another library's symbols. */
#pragma GCC visibility push(hidden)

#if defined(__x86_64__) && defined(__GNUC__)
#define HAVE_KERNELS 1
#endif

/* A matrix is stored in panels of this many rows, column by column, so that one pass reads it in order. */
enum { PANEL = 16 };
/* The most int8 x int16 products that an int32 can sum. */
enum { MAX_BLOCK = 512 };

typedef enum { INT8, BF16, F16, F32 } Format;

typedef struct {
    const char *panels;  /* floats: [panel][column][PANEL]; INT8: [panel][column / 2][PANEL][2] */
    const float *scales; /* [panel][block][PANEL], or NULL; floats have one block */
    const float *bias;   /* [row], or NULL */
    Format format;
    size_t rows, columns, block;
} Matrix;

/* A LoRA of a matrix, which adds (input x a) x b. The matrix may stack several modules, so each of b's panels multiplies
   only its own module's part of the first product: b.columns values from the panel's offset. */
typedef struct {
    Matrix a, b;
    const int32_t *offsets; /* [panel] */
} Lora;

/* One layer's keys and values for some sequences, each head laid out as the two matrices that attention multiplies. */
typedef struct {
    float *keys;   /* [sequence][head][capacity / PANEL][width][PANEL] */
    float *values; /* [sequence][head][width / PANEL][capacity][PANEL] */
    size_t capacity;
} Cache;

/* The queries, keys and values of a batch of tokens, side by side in one row for each token. */
typedef struct {
    float *rows;
    size_t tokens, heads, kv_heads, width;
} Heads;

typedef struct {
    const float *table;                 /* [position][cosines, sines] */
    const float *query_norm, *key_norm; /* or NULL */
    float epsilon;
} Rotation;

/* The positions of a batch of tokens. In prefill they are consecutive from `position`. In decoding, every candidate's
   token is at `position`, which is `step` tokens after the prompt. */
typedef struct {
    size_t position, step;
    const int32_t *candidates; /* NULL for a prompt */
} Positions;

/* The arguments of a matmul of tokens by panels that lie `panel_stride` bytes apart. INT8 reads the activations from
   `rounded`, and the other formats from `input`. */
typedef struct {
    Format format;
    const char *weights;
    const float *scales;
    size_t panel_stride, depth, block;
    const float *input, *input_scales;
    const int16_t *rounded;
    size_t tokens, input_stride;
    float *output;
    size_t output_stride;
    bool accumulate;
} PanelMatmul;

/* The memory to prefetch while a tile computes. It advances by `stride` bytes in each iteration. */
typedef struct {
    const char *next;
    size_t stride;
} Prefetch;

extern bool use_avx512;
bool has_avx512(void);
void multiply_avx512(PanelMatmul first, size_t panels);

typedef void (*Task)(const void *context, size_t index);
void pool_grow(size_t threads);
void pool_run(Task task, const void *context, size_t count);

/* The kernels that return bool return false when memory runs out. */
void pack(const char *source, size_t rows, size_t units, size_t unit_bytes, bool offset, char *panels);
bool linear(const Matrix *matrix, const Lora *lora, const float *input, size_t tokens, float *output, bool accumulate);
void rms_norm(const float *input, const float *weight, float epsilon, size_t tokens, size_t width, float *output);
void swiglu(const float *input, size_t tokens, size_t width, float *output);
float log_sum_exp(const float *values, size_t count);
void rotate_and_store(const Heads *heads, const Rotation *rotation, const Positions *pos, const Cache *cache);
bool attend(const Heads *heads, const Positions *pos, const Cache *prompt, const Cache *own, float *output);

static inline size_t min_size(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t ceil_div(size_t total, size_t each) { return (total + each - 1) / each; }
static inline size_t format_bytes(Format format) { return format == INT8 ? 1 : format == F32 ? 4 : 2; }

#pragma GCC visibility pop
