// Rotary positions, and the write of keys and values into the paged cache.
#include "threads.h"

typedef struct {
    Array qkv, cos_sin, cache, query_weight, key_weight;
    const int32_t *slot_mapping;
    i64 rows, stride, query_heads, kv_heads, size, rotary_size, cache_slots, unit_offset, normed_values, threads;
    double eps;
} Rotation;

static float inverse_rms(const Rotation *job, i64 at) {
    vec squares = {0};
    for (i64 i = 0; i < job->size; i += LANES) {
        vec x = load(job->qkv, at + i, job->size - i);
        squares = mad(x, x, squares);
    }
    return 1 / sqrtf(sum_of_lanes(squares) / job->size + (float)job->eps);
}

static void normalise_head(const Rotation *job, i64 at) {
    float scale = inverse_rms(job, at);
    for (i64 i = 0; i < job->size; i += LANES)
        store(job->qkv, at + i, job->size - i, load(job->qkv, at + i, job->size - i) * scale);
}

static void rotate_head(const Rotation *job, i64 row, i64 at, Array norm_weight) {
    i64 size = job->size, turned = job->rotary_size, half = turned / 2;
    float scale = norm_weight.start ? inverse_rms(job, at) : 1, offset = job->unit_offset;
    for (i64 i = 0; i < half; i += LANES) {
        i64 count = half - i;
        vec low = load(job->qkv, at + i, count), high = load(job->qkv, at + half + i, count);
        vec cos = load(job->cos_sin, row * turned + i, count), sin = load(job->cos_sin, row * turned + half + i, count);
        if (norm_weight.start) {
            low = low * scale * (load(norm_weight, i, count) + offset);
            high = high * scale * (load(norm_weight, half + i, count) + offset);
        }
        store(job->qkv, at + i, count, low * cos - high * sin);
        store(job->qkv, at + half + i, count, high * cos + low * sin);
    }
    for (i64 i = turned; norm_weight.start && i < size; i += LANES) {
        vec gains = load(norm_weight, i, size - i) + offset;
        store(job->qkv, at + i, size - i, load(job->qkv, at + i, size - i) * scale * gains);
    }
}

static void rotate_row(const void *argument, i64 row) {
    const Rotation *job = argument;
    i64 at = row * job->stride, head_bytes = job->size * size_of(job->qkv.type);
    for (i64 head = 0; job->cos_sin.start && head < job->query_heads + job->kv_heads; head++)
        rotate_head(job, row, at + head * job->size, head < job->query_heads ? job->query_weight : job->key_weight);
    for (i64 head = 0; job->normed_values && head < job->kv_heads; head++)
        normalise_head(job, at + (job->query_heads + job->kv_heads + head) * job->size);
    if (!job->slot_mapping || job->slot_mapping[row] < 0) return;
    for (i64 half = 0, bytes = job->kv_heads * head_bytes; half < 2; half++) {
        const char *from = job->qkv.start + at * size_of(job->qkv.type) + job->query_heads * head_bytes + half * bytes;
        memcpy(job->cache.start + (half * job->cache_slots + job->slot_mapping[row]) * bytes, from, bytes);
    }
}

Refusal rotate_and_cache(const Rotation *job) {
    for (i64 row = 0; job->slot_mapping && row < job->rows; row++)
        if (job->slot_mapping[row] >= job->cache_slots) return "A slot lies beyond the KV cache.";
    share_rows(rotate_row, job, job->rows, (job->query_heads + 2 * job->kv_heads) * job->size, job->threads);
    return NULL;
}
