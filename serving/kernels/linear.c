/* The linear layer's matmul. With int8 weights, activations are rounded to 16 bits with a scale for each block of
   columns: one instruction then does 16 multiply-adds instead of 8, and the rounding is some 250 times finer than
   int8's. */
#include "kernels.h"

#ifdef HAVE_KERNELS
#include <stdlib.h>
#include <string.h>

#include "vectors.h"

/* The number of tokens whose activations stay in the L2 cache while the panels stream past. */
enum { BAND = 64 };
/* The approximate number of multiply-adds in one task: enough to dwarf the cost of scheduling it. */
enum { TASK_SIZE = 1 << 18 };
/* AVX-512 tiles are faster and take two panels at a time, so their tasks are this many times larger. */
enum { AVX512_TASK_FACTOR = 4 };
enum { ROUNDED_AT_ONCE = 16, MAX_INT16 = 32767 };

typedef struct {
    const Matrix *matrix;
    const float *input;
    int16_t *rounded;    /* [token][column] */
    float *input_scales; /* [token][block] */
    float *output;
    size_t tokens, blocks, panels_per_task, tasks_per_band;
    bool accumulate;
} MatmulJob;

/* Returns the scale, which is NaN if any input is not finite. */
INLINE float round_block(const float *input, size_t length, int16_t *output) {
    __m256i peak = _mm256_setzero_si256(); /* as integers, magnitudes keep their order and NaN is the largest */
    for (size_t i = 0; i < length; i += 8) {
        __m256i bits = _mm256_loadu_si256((const __m256i *)(input + i));
        peak = _mm256_max_epi32(peak, _mm256_and_si256(bits, _mm256_set1_epi32(INT32_MAX)));
    }
    bool not_finite = _mm256_movemask_epi8(_mm256_cmpgt_epi32(peak, _mm256_set1_epi32(0x7F7FFFFF)));
    float largest = max_of(_mm256_max_ps(_mm256_castsi256_ps(peak), _mm256_set1_ps(1e-30f)));
    __m256 factor = _mm256_set1_ps(MAX_INT16 / largest);
    for (size_t i = 0; i < length; i += 16) {
        __m256i low = _mm256_cvtps_epi32(_mm256_mul_ps(_mm256_loadu_ps(input + i), factor));
        __m256i high = _mm256_cvtps_epi32(_mm256_mul_ps(_mm256_loadu_ps(input + i + 8), factor));
        _mm256_storeu_si256((__m256i *)(output + i), _mm256_permute4x64_epi64(_mm256_packs_epi32(low, high), 0xD8));
    }
    return not_finite ? NAN : largest / MAX_INT16;
}

static VECTORIZED void round_tokens(const void *context, size_t task) {
    const MatmulJob *p = context;
    size_t columns = p->matrix->columns, block = p->matrix->block;
    for (size_t token = task * ROUNDED_AT_ONCE; token < min_size((task + 1) * ROUNDED_AT_ONCE, p->tokens); token++)
        for (size_t b = 0; b < p->blocks; b++) {
            size_t start = token * columns + b * block, length = min_size(block, columns - b * block);
            p->input_scales[token * p->blocks + b] = round_block(p->input + start, length, p->rounded + start);
        }
}

/* Inline assembly, because the compiler would regroup the sums and run out of registers. */
INLINE __m256i add_products(__m256i sum, __m256i a, __m256i b) {
    __m256i products = _mm256_madd_epi16(a, b);
    __asm__("vpaddd %1, %0, %0" : "+x"(sum) : "x"(products));
    return sum;
}

INLINE void integer_tile(int height, const MatmulJob *p, size_t token, size_t panel, float *output, Prefetch *wanted) {
    const Matrix *m = p->matrix;
    const size_t columns = m->columns;
    const __m128i *weights = (const __m128i *)(m->panels + panel * PANEL * columns);
    const int16_t *input = p->rounded + token * columns;
    Prefetch ahead = *wanted;
    for (size_t b = 0; b < p->blocks; b++) {
        __m256i sums[TILE][2];
        for (int row = 0; row < height; row++) sums[row][0] = sums[row][1] = _mm256_setzero_si256();
        for (const int16_t *end = input + min_size(m->block, columns - b * m->block); input < end;) {
            prefetch(&ahead);
            for (int pair = 0; pair < 2; pair++, weights += 2, input += 2) {
                __m256i low = _mm256_cvtepi8_epi16(_mm_loadu_si128(weights));
                __m256i high = _mm256_cvtepi8_epi16(_mm_loadu_si128(weights + 1));
                for (int row = 0; row < height; row++) {
                    int32_t two;
                    memcpy(&two, input + row * columns, sizeof two);
                    sums[row][0] = add_products(sums[row][0], _mm256_set1_epi32(two), low);
                    sums[row][1] = add_products(sums[row][1], _mm256_set1_epi32(two), high);
                }
            }
        }
        const float *scales = m->scales + (panel * p->blocks + b) * PANEL;
        for (int row = 0; row < height; row++)
            for (int half = 0; half < 2; half++) {
                float *target = output + row * m->rows + 8 * half;
                __m256 scale = _mm256_mul_ps(_mm256_set1_ps(p->input_scales[(token + row) * p->blocks + b]),
                                             _mm256_loadu_ps(scales + 8 * half));
                __m256 before = b || p->accumulate ? _mm256_loadu_ps(target) : _mm256_setzero_ps();
                _mm256_storeu_ps(target, _mm256_fmadd_ps(_mm256_cvtepi32_ps(sums[row][half]), scale, before));
            }
    }
    *wanted = ahead;
}

/* Multiplies tokens by one panel. Its tiles share the prefetching of the next panel. */
INLINE void multiply_panel(Format format, const MatmulJob *p, size_t first, size_t end, size_t panel) {
    const Matrix *m = p->matrix;
    size_t bytes = PANEL * m->columns * format_bytes(format), iterations = format == INT8 ? m->columns / 4 : m->columns;
    const char *weights = m->panels + panel * bytes;
    const float *scales = m->scales ? m->scales + panel * PANEL : NULL;
    Prefetch ahead = {weights + bytes, ceil_div(bytes, iterations * ceil_div(end - first, TILE))};
    for (size_t token = first; token < end; token += TILE) {
        float *output = p->output + token * m->rows + panel * PANEL;
        if (format == INT8) {
            WITH_HEIGHT(end - token, integer_tile(HEIGHT, p, token, panel, output, &ahead));
        } else {
            WITH_HEIGHT(end - token, float_tile(HEIGHT, format, p->input + token * m->columns, m->columns, weights,
                                                m->columns, scales, output, m->rows, p->accumulate, &ahead));
        }
    }
}

static PanelMatmul panels_of(const MatmulJob *p, size_t first, size_t end, size_t panel) {
    const Matrix *m = p->matrix;
    size_t bytes = PANEL * m->columns * format_bytes(m->format);
    return (PanelMatmul){
        .format = m->format,
        .weights = m->panels + panel * bytes,
        .scales = m->scales ? m->scales + panel * p->blocks * PANEL : NULL,
        .panel_stride = bytes,
        .depth = m->columns,
        .block = m->block,
        .input = p->input + first * m->columns,
        .input_scales = p->rounded ? p->input_scales + first * p->blocks : NULL,
        .rounded = p->rounded ? p->rounded + first * m->columns : NULL,
        .tokens = end - first,
        .input_stride = m->columns,
        .output = p->output + first * m->rows + panel * PANEL,
        .output_stride = m->rows,
        .accumulate = p->accumulate,
    };
}

static VECTORIZED void multiply(const void *context, size_t task) {
    const MatmulJob *p = context;
    size_t first = task / p->tasks_per_band * BAND, end = min_size(first + BAND, p->tokens);
    const Matrix *m = p->matrix;
    size_t start = task % p->tasks_per_band * p->panels_per_task;
    size_t last = min_size(start + p->panels_per_task, m->rows / PANEL);
    if (use_avx512) multiply_avx512(panels_of(p, first, end, start), last - start);
    else for (size_t panel = start; panel < last; panel++)
        switch (m->format) {
        case INT8: multiply_panel(INT8, p, first, end, panel); break;
        case BF16: multiply_panel(BF16, p, first, end, panel); break;
        case F16: multiply_panel(F16, p, first, end, panel); break;
        case F32: multiply_panel(F32, p, first, end, panel); break;
        }
    for (size_t token = first; m->bias && token < end; token++)
        for (size_t row = start * PANEL; row < last * PANEL; row++) p->output[token * m->rows + row] += m->bias[row];
}

bool linear(const Matrix *matrix, const float *input, size_t tokens, float *output, bool accumulate) {
    MatmulJob p = {.matrix = matrix, .input = input, .output = output, .tokens = tokens, .accumulate = accumulate};
    size_t height = tokens < TILE ? TILE : min_size(tokens, BAND);
    p.blocks = 1;
    p.panels_per_task = ceil_div(TASK_SIZE, height * PANEL * matrix->columns) * (use_avx512 ? AVX512_TASK_FACTOR : 1);
    p.tasks_per_band = ceil_div(matrix->rows / PANEL, p.panels_per_task);
    if (matrix->format == INT8) {
        p.blocks = ceil_div(matrix->columns, matrix->block);
        p.input_scales = malloc(tokens * (p.blocks * sizeof(float) + matrix->columns * sizeof(int16_t)));
        if (!p.input_scales) return false;
        p.rounded = (int16_t *)(p.input_scales + tokens * p.blocks);
        pool_run(round_tokens, &p, ceil_div(tokens, ROUNDED_AT_ONCE));
    }
    pool_run(multiply, &p, ceil_div(tokens, BAND) * p.tasks_per_band);
    free(p.input_scales);
    return true;
}

/* Packs eight two-byte units from each of a panel's rows. Each half of a vector transposes eight rows. */
INLINE void pack_eight(const char *source, size_t row_bytes, __m256i flip, __m256i *target) {
    __m256i a[8], b[8];
    for (int row = 0; row < 8; row++)
        a[row] = _mm256_xor_si256(flip, _mm256_loadu2_m128i((const __m128i *)(source + (row + 8) * row_bytes),
                                                            (const __m128i *)(source + row * row_bytes)));
    for (int i = 0; i < 4; i++)
        b[2 * i] = _mm256_unpacklo_epi16(a[i], a[i + 4]), b[2 * i + 1] = _mm256_unpackhi_epi16(a[i], a[i + 4]);
    for (int i = 0; i < 4; i++)
        a[2 * i] = _mm256_unpacklo_epi16(b[i], b[i + 4]), a[2 * i + 1] = _mm256_unpackhi_epi16(b[i], b[i + 4]);
    for (int i = 0; i < 4; i++) {
        _mm256_storeu_si256(target + 2 * i, _mm256_unpacklo_epi16(a[i], a[i + 4]));
        _mm256_storeu_si256(target + 2 * i + 1, _mm256_unpackhi_epi16(a[i], a[i + 4]));
    }
}

INLINE void pack_units(const char *source, size_t rows, size_t units, size_t size, char flip, char *panels) {
    for (size_t first = 0; first < rows; first += PANEL, source += PANEL * units * size) {
        size_t unit = 0;
        for (; size == 2 && unit + 8 <= units; unit += 8, panels += 8 * PANEL * size)
            pack_eight(source + unit * size, units * size, _mm256_set1_epi8(flip), (__m256i *)panels);
        for (; unit < units; unit++)
            for (size_t row = 0; row < PANEL; row++)
                for (size_t byte = 0; byte < size; byte++) *panels++ = source[(row * units + unit) * size + byte] ^ flip;
    }
}

/* Repacks [row][unit] as [panel][unit][PANEL]. A unit is one float or a pair of bytes; `offset` subtracts 128. */
VECTORIZED void pack(const char *source, size_t rows, size_t units, size_t unit_bytes, bool offset, char *panels) {
    if (unit_bytes == 2) pack_units(source, rows, units, 2, offset ? -128 : 0, panels);
    else pack_units(source, rows, units, 4, 0, panels);
}
#endif
