/* AVX2 helpers that the kernels share. */
#pragma once

#include <immintrin.h>
#include <math.h>

#include "kernels.h"

#define VECTORIZED __attribute__((target("avx2,fma,f16c")))
#define INLINE static inline __attribute__((always_inline)) VECTORIZED

/* A tile is this many tokens by one panel: eight accumulators, which just hides the latency of a multiply-add. */
enum { TILE = 4 };

/* Runs `call` with HEIGHT as a constant, so that the compiler keeps each tile in registers. */
#define WITH_HEIGHT(height, call)                           \
    switch (height) {                                       \
    case 1: { enum { HEIGHT = 1 }; call; break; }           \
    case 2: { enum { HEIGHT = 2 }; call; break; }           \
    case 3: { enum { HEIGHT = 3 }; call; break; }           \
    default: { enum { HEIGHT = TILE }; call; break; }       \
    }

INLINE void prefetch(Prefetch *ahead) {
    _mm_prefetch(ahead->next, _MM_HINT_T0);
    ahead->next += ahead->stride;
}

INLINE float sum_of(__m256 v) {
    __m128 half = _mm_add_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    half = _mm_add_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_add_ss(half, _mm_movehdup_ps(half)));
}

INLINE float max_of(__m256 v) {
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_max_ss(half, _mm_movehdup_ps(half)));
}

/* e^x = 2^n e^r with |r| <= ln(2) / 2, and e^r by its Taylor series, good to 2e-7. The argument is held within 60 of
   zero, which keeps later products clear of denormal numbers. NaN stays NaN. */
INLINE __m256 exp_of(__m256 x) {
    x = _mm256_min_ps(_mm256_set1_ps(60), _mm256_max_ps(_mm256_set1_ps(-60), x));
    __m256i n = _mm256_cvtps_epi32(_mm256_mul_ps(x, _mm256_set1_ps(1.44269504f)));
    __m256 r = _mm256_fnmadd_ps(_mm256_cvtepi32_ps(n), _mm256_set1_ps(0.693147181f), x);
    static const float terms[] = {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    __m256 series = _mm256_set1_ps(1.f / 720);
    for (int i = 0; i < 6; i++) series = _mm256_fmadd_ps(series, r, _mm256_set1_ps(terms[i]));
    __m256i power = _mm256_slli_epi32(_mm256_add_epi32(n, _mm256_set1_epi32(127)), 23);
    return _mm256_mul_ps(series, _mm256_castsi256_ps(power));
}

INLINE void normalize(const float *input, const float *weight, float epsilon, size_t width, float *output) {
    __m256 squares = _mm256_setzero_ps();
    for (size_t i = 0; i < width; i += 8) {
        __m256 x = _mm256_loadu_ps(input + i);
        squares = _mm256_fmadd_ps(x, x, squares);
    }
    float factor = 1 / sqrtf(sum_of(squares) / (float)width + epsilon);
    for (size_t i = 0; i < width; i++) output[i] = input[i] * factor * weight[i];
}

/* output[height][PANEL] (+)= input[height][depth] x panel[depth][PANEL], times `scales` if there are any. */
INLINE void float_tile(int height, Format format, const float *input, size_t input_stride, const char *panel,
                       size_t depth, const float *scales, float *output, size_t output_stride, bool accumulate,
                       Prefetch *wanted) {
    Prefetch ahead = *wanted;
    __m256 sums[TILE][2];
    for (int row = 0; row < height; row++) sums[row][0] = sums[row][1] = _mm256_setzero_ps();
#pragma GCC unroll 2
    for (size_t k = 0; k < depth; k++, panel += PANEL * format_bytes(format)) {
        __m256 low, high;
        if (format == BF16) { /* holds rows 0-3, 8-11 and 4-7, 12-15 until the end */
            __m256i bits = _mm256_loadu_si256((const __m256i *)panel);
            low = _mm256_castsi256_ps(_mm256_unpacklo_epi16(_mm256_setzero_si256(), bits));
            high = _mm256_castsi256_ps(_mm256_unpackhi_epi16(_mm256_setzero_si256(), bits));
        } else if (format == F16) {
            low = _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)panel));
            high = _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)panel + 1));
        } else {
            low = _mm256_loadu_ps((const float *)panel);
            high = _mm256_loadu_ps((const float *)panel + 8);
        }
        prefetch(&ahead);
        for (int row = 0; row < height; row++) {
            __m256 x = _mm256_set1_ps(input[row * input_stride + k]);
            sums[row][0] = _mm256_fmadd_ps(x, low, sums[row][0]);
            sums[row][1] = _mm256_fmadd_ps(x, high, sums[row][1]);
        }
    }
    for (int row = 0; row < height; row++) {
        __m256 halves[2] = {sums[row][0], sums[row][1]};
        if (format == BF16) {
            halves[0] = _mm256_permute2f128_ps(sums[row][0], sums[row][1], 0x20);
            halves[1] = _mm256_permute2f128_ps(sums[row][0], sums[row][1], 0x31);
        }
        for (int half = 0; half < 2; half++) {
            float *target = output + row * output_stride + 8 * half;
            __m256 value = scales ? _mm256_mul_ps(halves[half], _mm256_loadu_ps(scales + 8 * half)) : halves[half];
            _mm256_storeu_ps(target, accumulate ? _mm256_add_ps(value, _mm256_loadu_ps(target)) : value);
        }
    }
    *wanted = ahead;
}
