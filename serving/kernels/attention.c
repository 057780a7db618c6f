/* Attention in which all candidates share the prompt's keys and values, and read them in one pass. */
#include "kernels.h"

#ifdef HAVE_KERNELS
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "vectors.h"

/* The approximate number of queries that one task runs against a head's keys and values. */
enum { QUERIES_PER_TASK = 24 };

typedef struct {
    const Heads *heads;
    const Rotation *rotation;
    const Positions *pos;
    const Cache *cache;
} StoreJob;

typedef struct {
    const Heads *heads;
    const Positions *pos;
    const Cache *prompt, *own;
    float *output;
    size_t tokens_per_task, tasks_per_head;
    atomic_bool *out_of_memory;
} AttentionJob;

static size_t row_width(const Heads *h) { return (h->heads + 2 * h->kv_heads) * h->width; }

/* Returns the cache of one head of one sequence. */
static Cache head_of(const Cache *cache, const Heads *h, size_t sequence, size_t head) {
    size_t offset = (sequence * h->kv_heads + head) * cache->capacity * h->width;
    return (Cache){cache->keys + offset, cache->values + offset, cache->capacity};
}

INLINE void rotate(float *head, size_t width, const float *norm, float epsilon, const float *angles, float scale) {
    if (norm) normalize(head, norm, epsilon, width, head);
    size_t half = width / 2;
    for (size_t i = 0; i < half; i += 8) {
        __m256 cosine = _mm256_loadu_ps(angles + i), sine = _mm256_loadu_ps(angles + half + i);
        __m256 a = _mm256_loadu_ps(head + i), b = _mm256_loadu_ps(head + half + i), by = _mm256_set1_ps(scale);
        _mm256_storeu_ps(head + i, _mm256_mul_ps(by, _mm256_fmsub_ps(a, cosine, _mm256_mul_ps(b, sine))));
        _mm256_storeu_ps(head + half + i, _mm256_mul_ps(by, _mm256_fmadd_ps(b, cosine, _mm256_mul_ps(a, sine))));
    }
}

/* Applies RoPE to one key-value head and its queries, and caches its keys and values. */
static VECTORIZED void store_head(const void *context, size_t head) {
    const StoreJob *s = context;
    const Heads *h = s->heads;
    const Rotation *r = s->rotation;
    const int32_t *candidates = s->pos->candidates;
    size_t width = h->width, group = h->heads / h->kv_heads;
    for (size_t token = 0; token < h->tokens; token++) {
        size_t position = s->pos->position + (candidates ? 0 : token), slot = candidates ? s->pos->step : position;
        const float *angles = r->table + position * width;
        float *row = h->rows + token * row_width(h);
        float *key = row + (h->heads + head) * width, *value = key + h->kv_heads * width;
        for (size_t query = head * group; query < (head + 1) * group; query++)
            rotate(row + query * width, width, r->query_norm, r->epsilon, angles, 1 / sqrtf((float)width));
        rotate(key, width, r->key_norm, r->epsilon, angles, 1);
        Cache target = head_of(s->cache, h, candidates ? candidates[token] : 0, head);
        for (size_t i = 0; i < width; i++) target.keys[(slot / PANEL * width + i) * PANEL + slot % PANEL] = key[i];
        for (size_t i = 0; i < width; i += PANEL)
            memcpy(target.values + i * target.capacity + slot * PANEL, value + i, PANEL * sizeof(float));
    }
}

void rotate_and_store(const Heads *heads, const Rotation *rotation, const Positions *pos, const Cache *cache) {
    pool_run(store_head, &(StoreJob){heads, rotation, pos, cache}, heads->kv_heads);
}

/* output[rows][panels x PANEL] (+)= input[rows][depth] x the panels, which lie `panel_stride` floats apart. */
static VECTORIZED void multiply(const float *input, size_t rows, size_t input_stride, size_t depth, const float *matrix,
                                size_t panels, size_t panel_stride, float *output, size_t output_stride,
                                bool accumulate) {
    if (use_avx512) {
        PanelMatmul first = {.format = F32, .weights = (const char *)matrix, .depth = depth, .input = input,
                             .panel_stride = panel_stride * sizeof(float), .tokens = rows, .input_stride = input_stride,
                             .output = output, .output_stride = output_stride, .accumulate = accumulate};
        multiply_avx512(first, panels);
        return;
    }
    for (size_t panel = 0; panel < panels; panel++, matrix += panel_stride) {
        Prefetch ahead = {(const char *)(matrix + panel_stride), ceil_div(PANEL * sizeof(float), ceil_div(rows, TILE))};
        for (size_t row = 0; row < rows; row += TILE)
            WITH_HEIGHT(rows - row, float_tile(HEIGHT, F32, input + row * input_stride, input_stride,
                                               (const char *)matrix, depth, NULL,
                                               output + row * output_stride + panel * PANEL, output_stride, accumulate,
                                               &ahead));
    }
}

static void score(const float *queries, size_t rows, size_t width, const Cache *head, size_t length, float *scores,
                  size_t stride) {
    multiply(queries, rows, width, width, head->keys, ceil_div(length, PANEL), width * PANEL, scores, stride, false);
}

static void mix_values(const float *weights, size_t rows, size_t stride, const Cache *head, size_t length, size_t width,
                float *output, bool accumulate) {
    multiply(weights, rows, stride, length, head->values, width / PANEL, head->capacity * PANEL, output, width,
             accumulate);
}

/* Softmax without its division, over the first `visible` scores; the rest of `length` become 0. Returns the sum. */
INLINE float exponentiate(float *scores, size_t visible, size_t length) {
    size_t whole = ceil_div(visible, 8) * 8;
    for (size_t i = visible; i < whole; i++) scores[i] = -INFINITY;
    __m256 peak = _mm256_set1_ps(-INFINITY), total = _mm256_setzero_ps();
    for (size_t i = 0; i < whole; i += 8) peak = _mm256_max_ps(peak, _mm256_loadu_ps(scores + i));
    peak = _mm256_set1_ps(max_of(peak));
    for (size_t i = 0; i < whole; i += 8) {
        __m256 weight = exp_of(_mm256_sub_ps(_mm256_loadu_ps(scores + i), peak));
        _mm256_storeu_ps(scores + i, weight);
        total = _mm256_add_ps(total, weight);
    }
    memset(scores + visible, 0, (length - visible) * sizeof(float));
    return sum_of(total);
}

static VECTORIZED void attend_tokens(const void *context, size_t task) {
    const AttentionJob *a = context;
    const Heads *h = a->heads;
    const Positions *pos = a->pos;
    size_t head = task / a->tasks_per_head, first = task % a->tasks_per_head * a->tokens_per_task;
    size_t tokens = min_size(a->tokens_per_task, h->tokens - first), width = h->width;
    size_t group = h->heads / h->kv_heads, rows = tokens * group;
    /* A row of scores has `shared` entries for the prompt's tokens, then `own` entries for the candidate's. */
    size_t shared = pos->candidates ? pos->position - pos->step : pos->position + first + tokens;
    size_t own = pos->candidates ? pos->step + 1 : 0, stride = (ceil_div(shared + own, PANEL) + 1) * PANEL;
    float *queries = malloc(rows * (2 * width + stride + 1) * sizeof(float));
    if (!queries) {
        *a->out_of_memory = true;
        return;
    }
    float *mixed = queries + rows * width, *scores = mixed + rows * width, *totals = scores + rows * stride;

    for (size_t t = 0; t < tokens; t++)
        memcpy(queries + t * group * width, h->rows + (first + t) * row_width(h) + head * group * width,
               group * width * sizeof(float));
    if (!rows) __builtin_unreachable(); /* or GCC warns that the queries may be unset */
    Cache prompt = head_of(a->prompt, h, 0, head);
    score(queries, rows, width, &prompt, shared, scores, stride);
    for (size_t t = 0; own && t < tokens; t++) {
        Cache candidate = head_of(a->own, h, pos->candidates[first + t], head);
        score(queries + t * group * width, group, width, &candidate, own, scores + t * group * stride + shared, stride);
    }
    for (size_t row = 0; row < rows; row++) {
        size_t visible = own ? shared + own : pos->position + first + row / group + 1;
        totals[row] = exponentiate(scores + row * stride, visible, shared + own);
    }
    mix_values(scores, rows, stride, &prompt, shared, width, mixed, false);
    for (size_t t = 0; own && t < tokens; t++) {
        Cache candidate = head_of(a->own, h, pos->candidates[first + t], head);
        mix_values(scores + t * group * stride + shared, group, stride, &candidate, own, width,
                   mixed + t * group * width, true);
    }
    for (size_t row = 0; row < rows; row++) {
        float *output = a->output + ((first + row / group) * h->heads + head * group + row % group) * width;
        float factor = 1 / totals[row];
        for (size_t i = 0; i < width; i++) output[i] = mixed[row * width + i] * factor;
    }
    free(queries);
}

bool attend(const Heads *heads, const Positions *pos, const Cache *prompt, const Cache *own, float *output) {
    atomic_bool out_of_memory = false;
    size_t per_task = ceil_div(QUERIES_PER_TASK, heads->heads / heads->kv_heads * TILE) * TILE;
    /* With few heads and few tokens, smaller tasks keep every thread busy. */
    if (heads->kv_heads * ceil_div(heads->tokens, per_task) < 8) per_task = TILE;
    AttentionJob a = {heads, pos, prompt, own, output, per_task, ceil_div(heads->tokens, per_task), &out_of_memory};
    pool_run(attend_tokens, &a, heads->kv_heads * a.tasks_per_head);
    return !out_of_memory;
}
#endif
