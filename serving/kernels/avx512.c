/* Matmuls with AVX-512 and VNNI. Sums are taken in the same order as in the AVX2 tiles, so results are identical. */
#include "kernels.h"

#ifdef HAVE_KERNELS
#include <immintrin.h>
#include <string.h>

#define AVX512 __attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512vnni")))
#define INLINE static inline __attribute__((always_inline)) AVX512
#define UNROLLED _Pragma("GCC unroll 8") for

/* A vector is a panel's rows, and a tile is this many tokens by two panels: sixteen accumulators. */
enum { TILE = 8, CACHE_LINE = 64 };

bool use_avx512;

bool has_avx512(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512vnni");
}

INLINE void prefetch(Prefetch *ahead) {
    _mm_prefetch(ahead->next, _MM_HINT_T1);
    ahead->next += ahead->stride;
}

INLINE void integer_tile(int height, int count, const PanelMatmul *p, size_t token, Prefetch *wanted) {
    const char *weights = p->weights;
    const int16_t *input = p->rounded + token * p->depth;
    const size_t depth = p->depth, panel_stride = p->panel_stride, blocks = ceil_div(depth, p->block);
    Prefetch ahead = *wanted;
    for (size_t b = 0; b < blocks; b++) {
        __m512i sums[TILE][2], pairs[2];
        UNROLLED(int row = 0; row < height; row++) sums[row][0] = sums[row][1] = _mm512_setzero_si512();
        for (const int16_t *end = input + min_size(p->block, depth - b * p->block); input < end; input += 2) {
            prefetch(&ahead);
            UNROLLED(int n = 0; n < count; n++)
                pairs[n] = _mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)(weights + n * panel_stride)));
            weights += 2 * PANEL;
            UNROLLED(int row = 0; row < height; row++) {
                int32_t two;
                memcpy(&two, input + row * depth, sizeof two);
                __m512i both = _mm512_set1_epi32(two);
                /* Inline assembly, because the compiler would copy every sum in every iteration. */
                UNROLLED(int n = 0; n < count; n++)
                    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums[row][n]) : "v"(both), "v"(pairs[n]));
            }
        }
        UNROLLED(int row = 0; row < height; row++) UNROLLED(int n = 0; n < count; n++) {
            float *target = p->output + (token + row) * p->output_stride + n * PANEL;
            __m512 scale = _mm512_mul_ps(_mm512_set1_ps(p->input_scales[(token + row) * blocks + b]),
                                         _mm512_loadu_ps(p->scales + (n * blocks + b) * PANEL));
            __m512 before = b || p->accumulate ? _mm512_loadu_ps(target) : _mm512_setzero_ps();
            _mm512_storeu_ps(target, _mm512_fmadd_ps(_mm512_cvtepi32_ps(sums[row][n]), scale, before));
        }
    }
    *wanted = ahead;
}

INLINE __m512 column(Format format, const char *weights) {
    if (format == F32) return _mm512_loadu_ps(weights);
    __m256i bits = _mm256_loadu_si256((const __m256i *)weights);
    return format == F16 ? _mm512_cvtph_ps(bits) : _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(bits), 16));
}

INLINE void float_tile(int height, int count, Format format, const PanelMatmul *p, size_t token, Prefetch *wanted) {
    const char *weights = p->weights;
    const float *input = p->input + token * p->input_stride;
    const size_t stride = p->input_stride, panel_stride = p->panel_stride;
    Prefetch ahead = *wanted;
    __m512 sums[TILE][2], columns[2];
    UNROLLED(int row = 0; row < height; row++) sums[row][0] = sums[row][1] = _mm512_setzero_ps();
    for (const float *end = input + p->depth; input < end; input++, weights += PANEL * format_bytes(format)) {
        prefetch(&ahead);
        if (format == F32) prefetch(&ahead);
        UNROLLED(int n = 0; n < count; n++) columns[n] = column(format, weights + n * panel_stride);
        UNROLLED(int row = 0; row < height; row++) {
            __m512 x = _mm512_set1_ps(input[row * stride]);
            UNROLLED(int n = 0; n < count; n++) sums[row][n] = _mm512_fmadd_ps(x, columns[n], sums[row][n]);
        }
    }
    UNROLLED(int row = 0; row < height; row++) UNROLLED(int n = 0; n < count; n++) {
        float *target = p->output + (token + row) * p->output_stride + n * PANEL;
        __m512 value = p->scales ? _mm512_mul_ps(sums[row][n], _mm512_loadu_ps(p->scales + n * PANEL)) : sums[row][n];
        _mm512_storeu_ps(target, p->accumulate ? _mm512_add_ps(value, _mm512_loadu_ps(target)) : value);
    }
    *wanted = ahead;
}

INLINE void tile(int height, int count, Format format, const PanelMatmul *p, size_t token, Prefetch *ahead) {
    if (format == INT8) integer_tile(height, count, p, token, ahead);
    else float_tile(height, count, format, p, token, ahead);
}

/* Each size and format gets a loop of its own, so that the compiler keeps the tile in registers. */
INLINE void tiles(int count, Format format, const PanelMatmul *p) {
    size_t per_tile = p->depth * PANEL * format_bytes(format) * 2 / CACHE_LINE;
    size_t next_bytes = min_size(2 * p->panel_stride, per_tile * CACHE_LINE); /* the tiles share the prefetching */
    Prefetch ahead = {p->weights + 2 * p->panel_stride, ceil_div(next_bytes, per_tile * ceil_div(p->tokens, TILE))};
    size_t token = 0;
    for (; token + TILE <= p->tokens; token += TILE) tile(TILE, count, format, p, token, &ahead);
    if (token + 4 <= p->tokens) tile(4, count, format, p, token, &ahead), token += 4;
    if (p->tokens - token == 3) tile(3, count, format, p, token, &ahead);
    if (p->tokens - token == 2) tile(2, count, format, p, token, &ahead);
    if (p->tokens - token == 1) tile(1, count, format, p, token, &ahead);
}

INLINE void dispatch_format(int count, const PanelMatmul *p) {
    switch (p->format) {
    case INT8: tiles(count, INT8, p); break;
    case BF16: tiles(count, BF16, p); break;
    case F16: tiles(count, F16, p); break;
    case F32: tiles(count, F32, p); break;
    }
}

AVX512 void multiply_avx512(PanelMatmul p, size_t panels) {
    size_t blocks = p.format == INT8 ? ceil_div(p.depth, p.block) : 1;
    for (; panels >= 2; panels -= 2) {
        dispatch_format(2, &p);
        p.weights += 2 * p.panel_stride;
        p.output += 2 * PANEL;
        if (p.scales) p.scales += 2 * blocks * PANEL;
    }
    if (panels) dispatch_format(1, &p);
}
#endif
