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

/* One matrix multiplication. */
typedef struct {
    const Matrix *matrix;
    const float *input;
    size_t input_stride;
    int16_t *rounded;    /* [token][column] */
    float *input_scales; /* [token][block] */
    float *output;
    size_t blocks;
    bool accumulate;
} Matmul;

/* A linear layer runs in two parallel steps. The first rounds the input and multiplies it by the LoRA's a. The second
   multiplies by the matrix, and adds the product with b while the output is still in the cache. */
typedef struct {
    Matmul base, shrink, expand;
    const Lora *lora; /* or NULL */
    size_t tokens, tokens_per_task, panels_per_task, tasks_per_band;
} LinearJob;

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

INLINE void round_tokens(const Matmul *p, size_t first, size_t end) {
    size_t columns = p->matrix->columns, block = p->matrix->block;
    for (size_t token = first; token < end; token++)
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

INLINE void integer_tile(int height, const Matmul *p, size_t token, size_t panel, float *output, Prefetch *wanted) {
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
INLINE void multiply_panel(Format format, const Matmul *p, size_t first, size_t end, size_t panel) {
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
            WITH_HEIGHT(end - token, float_tile(HEIGHT, format, p->input + token * p->input_stride, p->input_stride,
                                                weights, m->columns, scales, output, m->rows, p->accumulate, &ahead));
        }
    }
}

static PanelMatmul panels_of(const Matmul *p, size_t first, size_t end, size_t panel) {
    const Matrix *m = p->matrix;
    size_t bytes = PANEL * m->columns * format_bytes(m->format);
    return (PanelMatmul){
        .format = m->format,
        .weights = m->panels + panel * bytes,
        .scales = m->scales ? m->scales + panel * p->blocks * PANEL : NULL,
        .panel_stride = bytes,
        .depth = m->columns,
        .block = m->block,
        .input = p->input + first * p->input_stride,
        .input_scales = p->rounded ? p->input_scales + first * p->blocks : NULL,
        .rounded = p->rounded ? p->rounded + first * m->columns : NULL,
        .tokens = end - first,
        .input_stride = p->input_stride,
        .output = p->output + first * m->rows + panel * PANEL,
        .output_stride = m->rows,
        .accumulate = p->accumulate,
    };
}

/* Multiplies the tokens from `first` to `end` by the panels from `start` to `last`. */
static VECTORIZED void multiply(const Matmul *p, size_t first, size_t end, size_t start, size_t last) {
    const Matrix *m = p->matrix;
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

static VECTORIZED void prepare_input(const void *context, size_t task) {
    const LinearJob *job = context;
    size_t first = task * job->tokens_per_task, end = min_size(first + job->tokens_per_task, job->tokens);
    if (job->base.rounded) round_tokens(&job->base, first, end);
    if (job->lora) multiply(&job->shrink, first, end, 0, job->lora->a.rows / PANEL);
}

static VECTORIZED void compute_output(const void *context, size_t task) {
    const LinearJob *job = context;
    size_t first = task / job->tasks_per_band * BAND, end = min_size(first + BAND, job->tokens);
    size_t start = task % job->tasks_per_band * job->panels_per_task;
    size_t last = min_size(start + job->panels_per_task, job->base.matrix->rows / PANEL);
    multiply(&job->base, first, end, start, last);
    for (size_t next = start; job->lora && start < last; start = next) {
        const int32_t *offsets = job->lora->offsets;
        while (next < last && offsets[next] == offsets[start]) next++;
        Matmul module = job->expand;
        module.input += offsets[start];
        multiply(&module, first, end, start, next);
    }
}

bool linear(const Matrix *matrix, const Lora *lora, const float *input, size_t tokens, float *output, bool accumulate) {
    bool rounds = matrix->format == INT8;
    size_t columns = matrix->columns, blocks = rounds ? ceil_div(columns, matrix->block) : 1;
    size_t height = tokens < TILE ? TILE : min_size(tokens, BAND), low_rank = lora ? lora->a.rows : 0;
    LinearJob job = {
        .base = {matrix, input, columns, .output = output, .blocks = blocks, .accumulate = accumulate},
        .lora = lora,
        .tokens = tokens,
        .tokens_per_task = lora && tokens <= ROUNDED_AT_ONCE ? TILE : ROUNDED_AT_ONCE,
        .panels_per_task = ceil_div(TASK_SIZE, height * PANEL * columns) * (use_avx512 ? AVX512_TASK_FACTOR : 1),
    };
    job.tasks_per_band = ceil_div(matrix->rows / PANEL, job.panels_per_task);
    float *scratch = malloc(tokens * ((low_rank + blocks) * sizeof(float) + rounds * columns * sizeof(int16_t)));
    if (!scratch) return false;
    if (rounds) {
        job.base.input_scales = scratch + tokens * low_rank;
        job.base.rounded = (int16_t *)(job.base.input_scales + tokens * blocks);
    }
    if (lora) {
        job.shrink = (Matmul){&lora->a, input, columns, .output = scratch, .blocks = 1};
        job.expand = (Matmul){&lora->b, scratch, low_rank, .output = output, .blocks = 1, .accumulate = true};
    }
    if (rounds || lora) pool_run(prepare_input, &job, ceil_div(tokens, job.tokens_per_task));
    pool_run(compute_output, &job, ceil_div(tokens, BAND) * job.tasks_per_band);
    free(scratch);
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
