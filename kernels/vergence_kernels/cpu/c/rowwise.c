// The kernels that take each row on its own: activations, norms, rotary positions and sampling.
// Their twins say what they do.
#include "activation.h"
#include "threads.h"

enum { WORTH_SHARING = 1 << 15 };  // numbers

INLINE void share_rows(Task *task, const void *job, i64 rows, i64 width, i64 threads) {
    share(task, job, rows, rows * width < WORTH_SHARING ? 1 : threads);
}

typedef struct {
    Array x, out;
    i64 rows, width, gated, kind, threads;  // the width is that of `out`
} Activating;

static void activate_row(const void *argument, i64 row) {
    const Activating job = *(const Activating *)argument;
    for (i64 i = 0, at = row * job.width * (1 + job.gated); i < job.width; i += LANES) {
        vec y = activate(load(job.x, at + i, job.width - i), job.kind);
        if (job.gated) y *= load(job.x, at + job.width + i, job.width - i);
        store(job.out, row * job.width + i, job.width - i, y);
    }
}

void activate_rows(const Activating *job) { share_rows(activate_row, job, job->rows, job->width, job->threads); }

typedef struct {
    Array residual, weight, bias, branch, branch_bias, branch_scale, out;
    i64 rows, width, leaves, centered, threads;
    double eps;
} AddNorm;

static void add_norm_row(const void *argument, i64 row) {
    const AddNorm *job = argument;
    i64 width = job->width, at = row * width;
    vec sum = {0}, squares = {0};
    for (i64 i = 0; i < width; i += LANES) {
        i64 count = width - i;
        if (job->branch.start) {
            vec total = load(job->branch, at + i, count);
            for (i64 leaf = 1; leaf < job->leaves; leaf++) total += load(job->branch, leaf * job->rows * width + at + i, count);
            if (job->branch_bias.start) total += load(job->branch_bias, i, count);
            if (job->branch_scale.start) total *= load(job->branch_scale, i, count);
            store(job->residual, at + i, count, load(job->residual, at + i, count) + total);
        }
        sum += load(job->residual, at + i, count);
    }
    float mean = job->centered ? sum_of_lanes(sum) / width : 0;
    for (i64 i = 0; i < width; i += LANES) {
        vec x = load(job->residual, at + i, width - i) - mean;
        for (i64 lane = width - i; lane < LANES; lane++) x[lane] = 0;
        squares = mad(x, x, squares);
    }
    float scale = 1 / sqrtf(sum_of_lanes(squares) / width + (float)job->eps);
    for (i64 i = 0; i < width; i += LANES) {
        vec y = (load(job->residual, at + i, width - i) - mean) * scale * load(job->weight, i, width - i);
        store(job->out, at + i, width - i, job->bias.start ? y + load(job->bias, i, width - i) : y);
    }
}

void add_norm(const AddNorm *job) { share_rows(add_norm_row, job, job->rows, job->width, job->threads); }

typedef struct {
    Array qkv, cos_sin, cache, query_weight, key_weight;
    const int32_t *slots;
    i64 rows, query_heads, kv_heads, size, cache_slots, threads;
    double eps;
} Rotation;

static void rotate_head(const Rotation *job, i64 row, i64 at, Array norm_weight) {
    i64 size = job->size, half = size / 2;
    vec squares = {0};
    for (i64 i = 0; norm_weight.start && i < size; i += LANES) {
        vec x = load(job->qkv, at + i, size - i);
        squares = mad(x, x, squares);
    }
    float scale = norm_weight.start ? 1 / sqrtf(sum_of_lanes(squares) / size + (float)job->eps) : 1;
    for (i64 i = 0; i < half; i += LANES) {
        i64 count = half - i;
        vec low = load(job->qkv, at + i, count), high = load(job->qkv, at + half + i, count);
        vec cos = load(job->cos_sin, row * size + i, count), sin = load(job->cos_sin, row * size + half + i, count);
        if (norm_weight.start) {
            low = low * scale * load(norm_weight, i, count);
            high = high * scale * load(norm_weight, half + i, count);
        }
        store(job->qkv, at + i, count, low * cos - high * sin);
        store(job->qkv, at + half + i, count, high * cos + low * sin);
    }
}

static void rotate_row(const void *argument, i64 row) {
    const Rotation *job = argument;
    i64 heads = job->query_heads + 2 * job->kv_heads, head_bytes = job->size * size_of(job->qkv.type);
    for (i64 head = 0; job->cos_sin.start && head < job->query_heads + job->kv_heads; head++)
        rotate_head(job, row, (row * heads + head) * job->size, head < job->query_heads ? job->query_weight : job->key_weight);
    if (!job->slots || job->slots[row] < 0) return;
    for (i64 half = 0, bytes = job->kv_heads * head_bytes; half < 2; half++) {
        const char *from = job->qkv.start + (row * heads + job->query_heads) * head_bytes + half * bytes;
        memcpy(job->cache.start + (half * job->cache_slots + job->slots[row]) * bytes, from, bytes);
    }
}

void rotate_and_cache(const Rotation *job) {
    share_rows(rotate_row, job, job->rows, (job->query_heads + 2 * job->kv_heads) * job->size, job->threads);
}

typedef struct {
    const float *logits, *temperatures, *floors;
    const uint32_t *keys;
    int32_t *tokens;
    i64 rows, vocabulary, mix_first, mix_second, not_finite, threads;
} Picking;

INLINE uint32_t scramble(const Picking *job, uint32_t bits) {
    bits = (bits ^ bits >> 16) * (uint32_t)job->mix_first;
    bits = (bits ^ bits >> 15) * (uint32_t)job->mix_second;
    return bits ^ bits >> 15;
}

static void pick_row(const void *argument, i64 row) {
    const Picking *job = argument;
    const float *logits = job->logits + row * job->vocabulary;
    float temperature = job->temperatures[row], floor = temperature ? job->floors[row] : -INFINITY, best = -INFINITY;
    int32_t picked = 0, finite = 1;
    for (int32_t token = 0; token < job->vocabulary; token++) {
        float score = logits[token];
        finite &= fabsf(score) < INFINITY;
        if (temperature) {
            uint32_t bits = scramble(job, scramble(job, token ^ job->keys[2 * row]) ^ job->keys[2 * row + 1]);
            // All but one draw in 256 add less than 5.6 temperatures. That rules out most tokens without a logarithm.
            if (score < floor || (bits >> 24 != 255 && score + 5.6f * temperature < best)) continue;
            score -= temperature * logf(-logf(((bits >> 9) + 0.5f) * 0x1p-23f));
        }
        if (__builtin_expect(score > best, 0)) best = score, picked = token;
    }
    job->tokens[row] = finite ? picked : job->not_finite;
}

void pick_tokens(const Picking *job) { share_rows(pick_row, job, job->rows, job->vocabulary, job->threads); }
