/* Attention in which all candidates share the prompt's keys and values, and read them in one pass. */
#include "kernels.h"

#ifdef HAVE_KERNELS
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "vectors.h"

/* About the queries that one task takes through a head's keys and values. */
enum { QUERIES_PER_TASK = 24 };

typedef struct {
    const Heads *heads;
    const Rotation *rotation;
    const Place *place;
    const Cache *cache;
} Storing;

typedef struct {
    const Heads *heads;
    const Place *place;
    const Cache *prompt, *own;
    float *output;
    size_t tokens_per_task, tasks_per_head;
    atomic_bool *out_of_memory;
} Attending;

static size_t row_width(const Heads *h) { return (h->heads + 2 * h->kv_heads) * h->width; }

/* One head of one sequence. */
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

/* One key-value head, with the queries that use it. */
static VECTORIZED void store_head(const void *context, size_t head) {
    const Storing *s = context;
    const Heads *h = s->heads;
    const Rotation *r = s->rotation;
    const int32_t *candidates = s->place->candidates;
    size_t width = h->width, group = h->heads / h->kv_heads;
    for (size_t token = 0; token < h->tokens; token++) {
        size_t position = s->place->position + (candidates ? 0 : token), slot = candidates ? s->place->step : position;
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

void rotate_and_store(const Heads *heads, const Rotation *rotation, const Place *place, const Cache *cache) {
    pool_run(store_head, &(Storing){heads, rotation, place, cache}, heads->kv_heads);
}

/* output[rows][panels x PANEL] (+)= input[rows][depth] x the panels, which lie `panel_stride` floats apart. */
static VECTORIZED void multiply(const float *input, size_t rows, size_t input_stride, size_t depth, const float *matrix,
                                size_t panels, size_t panel_stride, float *output, size_t output_stride,
                                bool accumulate) {
    if (is_wide) {
        Panels first = {.format = F32, .weights = (const char *)matrix, .apart = panel_stride * sizeof(float),
                        .depth = depth, .input = input, .tokens = rows, .input_stride = input_stride,
                        .output = output, .output_stride = output_stride, .accumulate = accumulate};
        multiply_wide(first, panels);
        return;
    }
    for (size_t panel = 0; panel < panels; panel++, matrix += panel_stride) {
        Prefetch ahead = {(const char *)(matrix + panel_stride), pieces(PANEL * sizeof(float), pieces(rows, TILE))};
        for (size_t row = 0; row < rows; row += TILE)
            WITH_HEIGHT(rows - row, float_tile(HEIGHT, F32, input + row * input_stride, input_stride,
                                               (const char *)matrix, depth, NULL,
                                               output + row * output_stride + panel * PANEL, output_stride, accumulate,
                                               &ahead));
    }
}

static void score(const float *queries, size_t rows, size_t width, const Cache *head, size_t length, float *scores,
                  size_t stride) {
    multiply(queries, rows, width, width, head->keys, pieces(length, PANEL), width * PANEL, scores, stride, false);
}

static void mix(const float *weights, size_t rows, size_t stride, const Cache *head, size_t length, size_t width,
                float *output, bool accumulate) {
    multiply(weights, rows, stride, length, head->values, width / PANEL, head->capacity * PANEL, output, width,
             accumulate);
}

/* Softmax without its division, over the first `visible` scores; the rest of `length` become 0. Returns the sum. */
INLINE float exponentiate(float *scores, size_t visible, size_t length) {
    size_t whole = pieces(visible, 8) * 8;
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
    const Attending *a = context;
    const Heads *h = a->heads;
    const Place *place = a->place;
    size_t head = task / a->tasks_per_head, first = task % a->tasks_per_head * a->tokens_per_task;
    size_t tokens = smaller(a->tokens_per_task, h->tokens - first), width = h->width;
    size_t group = h->heads / h->kv_heads, rows = tokens * group;
    /* A row of scores is `shared` of the prompt's, and then `own` of the candidate's. */
    size_t shared = place->candidates ? place->position - place->step : place->position + first + tokens;
    size_t own = place->candidates ? place->step + 1 : 0, stride = (pieces(shared + own, PANEL) + 1) * PANEL;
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
        Cache mine = head_of(a->own, h, place->candidates[first + t], head);
        score(queries + t * group * width, group, width, &mine, own, scores + t * group * stride + shared, stride);
    }
    for (size_t row = 0; row < rows; row++) {
        size_t visible = own ? shared + own : place->position + first + row / group + 1;
        totals[row] = exponentiate(scores + row * stride, visible, shared + own);
    }
    mix(scores, rows, stride, &prompt, shared, width, mixed, false);
    for (size_t t = 0; own && t < tokens; t++) {
        Cache mine = head_of(a->own, h, place->candidates[first + t], head);
        mix(scores + t * group * stride + shared, group, stride, &mine, own, width, mixed + t * group * width, true);
    }
    for (size_t row = 0; row < rows; row++) {
        float *output = a->output + ((first + row / group) * h->heads + head * group + row % group) * width;
        float factor = 1 / totals[row];
        for (size_t i = 0; i < width; i++) output[i] = mixed[row * width + i] * factor;
    }
    free(queries);
}

bool attend(const Heads *heads, const Place *place, const Cache *prompt, const Cache *own, float *output) {
    atomic_bool out_of_memory = false;
    size_t each = pieces(QUERIES_PER_TASK, heads->heads / heads->kv_heads * TILE) * TILE;
    /* With few heads and few tokens, smaller tasks keep every thread busy. */
    if (heads->kv_heads * pieces(heads->tokens, each) < 8) each = TILE;
    Attending a = {heads, place, prompt, own, output, each, pieces(heads->tokens, each), &out_of_memory};
    pool_run(attend_tokens, &a, heads->kv_heads * a.tasks_per_head);
    return !out_of_memory;
}
#endif
