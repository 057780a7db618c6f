/* The per-token kernels between the matmuls: RMSNorm, SwiGLU and log-sum-exp. */
#include "kernels.h"

#ifdef HAVE_KERNELS
#include "vectors.h"

/* Fewer tokens than this are not worth another thread. */
enum { TOKENS_PER_TASK = 16 };

typedef struct {
    const float *input, *weight;
    float *output;
    float epsilon;
    size_t tokens, width;
} Rows;

static VECTORIZED void normalize_rows(const void *context, size_t task) {
    const Rows *r = context;
    for (size_t token = task * TOKENS_PER_TASK; token < min_size((task + 1) * TOKENS_PER_TASK, r->tokens); token++)
        normalize(r->input + token * r->width, r->weight, r->epsilon, r->width, r->output + token * r->width);
}

void rms_norm(const float *input, const float *weight, float epsilon, size_t tokens, size_t width, float *output) {
    Rows rows = {input, weight, output, epsilon, tokens, width};
    pool_run(normalize_rows, &rows, ceil_div(tokens, TOKENS_PER_TASK));
}

static VECTORIZED void gate_rows(const void *context, size_t task) {
    const Rows *r = context;
    for (size_t token = task * TOKENS_PER_TASK; token < min_size((task + 1) * TOKENS_PER_TASK, r->tokens); token++) {
        const float *gates = r->input + 2 * token * r->width, *ups = gates + r->width;
        for (size_t i = 0; i < r->width; i += 8) {
            __m256 gate = _mm256_loadu_ps(gates + i);
            __m256 divisor = _mm256_add_ps(_mm256_set1_ps(1), exp_of(_mm256_sub_ps(_mm256_setzero_ps(), gate)));
            __m256 product = _mm256_mul_ps(_mm256_div_ps(gate, divisor), _mm256_loadu_ps(ups + i));
            _mm256_storeu_ps(r->output + token * r->width + i, product);
        }
    }
}

/* Each row of the input is `width` gates and then `width` values. */
void swiglu(const float *input, size_t tokens, size_t width, float *output) {
    Rows rows = {.input = input, .output = output, .tokens = tokens, .width = width};
    pool_run(gate_rows, &rows, ceil_div(tokens, TOKENS_PER_TASK));
}

/* Returns NaN if any value is NaN or the largest is infinite. */
VECTORIZED float log_sum_exp(const float *values, size_t count) {
    size_t whole = count / 8 * 8;
    float rest[8];
    for (size_t i = 0; i < 8; i++) rest[i] = whole + i < count ? values[whole + i] : -INFINITY;
    __m256 peaks = _mm256_loadu_ps(rest);
    for (size_t i = 0; i < whole; i += 8) peaks = _mm256_max_ps(peaks, _mm256_loadu_ps(values + i));
    float peak = max_of(peaks);
    peaks = _mm256_set1_ps(peak);
    __m256 total = exp_of(_mm256_sub_ps(_mm256_loadu_ps(rest), peaks));
    for (size_t i = 0; i < whole; i += 8)
        total = _mm256_add_ps(total, exp_of(_mm256_sub_ps(_mm256_loadu_ps(values + i), peaks)));
    return peak + logf(sum_of(total));
}
#endif
