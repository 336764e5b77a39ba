// Flash attention for decode, prefill and the vision towers alike.
//
// Each lane is one query, which meets the keys in order, in fixed segments. So its bits depend on its context alone.
// The heads of a group are further queries of their KV head.
#include "threads.h"

enum { SEGMENT = 64, AHEAD = 16, WIDE = 3, BUNDLES = 4, TASK_QUERIES = BUNDLES * WIDE * LANES };
static const float FLOOR = -1e30f;  // the peak before anything is seen; finite, so that two of them subtract to zero

typedef struct {
    int32_t first_row, queries, length, first_block;
} Extent;

typedef struct {
    Array q, keys, values, out;  // each is [tokens or slots, heads, size]
    i64 q_stride, key_stride, value_stride;
    i64 rows, heads, kv_heads, size, group, group_offset;
    const Extent *extents;
    i64 sequences, most_queries;
    const int32_t *blocks;  // with block tables attention is causal; without, a sequence's keys are in its own rows
    i64 block_entries, block_size, cache_slots;
    const int32_t *ahead;  // for each row, how many later tokens it sees
    i64 window;
    double scale;  // 0 is the usual one
    i64 threads;
} Attention;

// out[i][v] = the sum over k of a[i * across + k * along] * b[k][v], for `count` values of i.
// With `decay`, that is added to the old out[i][v] * decay[v].
INLINE void mix(int wide, vec *out, i64 count, const float *a, i64 across, i64 along, const vec *b, i64 depth, const vec *decay) {
    const int rows = 8 * wide + wide < REGISTERS ? 8 : 4;
    for (i64 first = 0; first < count; first += rows, a += rows * across, out += rows * wide) {
        vec sums[8][WIDE];
        UNROLLED for (int i = 0; i < rows; i++)
            UNROLLED for (int v = 0; v < wide; v++) sums[i][v] = splat(0);
        for (i64 k = 0; k < depth; k++)
            UNROLLED for (int i = 0; i < rows; i++)
                UNROLLED for (int v = 0; v < wide; v++)
                    sums[i][v] = mad(splat(a[i * across + k * along]), b[k * wide + v], sums[i][v]);
        UNROLLED for (int i = 0; i < rows; i++)
            UNROLLED for (int v = 0; v < wide; v++)
                out[i * wide + v] = decay ? mad(out[i * wide + v], decay[v], sums[i][v]) : sums[i][v];
    }
}

typedef struct {
    const float *keys, *values;  // [SEGMENT][padded]
    i64 start, count, size, padded;
} Segment;

typedef struct {  // up to WIDE vectors of queries
    vec peak[WIDE], mass[WIDE];
    ints first_visible[WIDE], last_visible[WIDE];
    i64 all_see_from, all_see_until;  // outside these, a key may be hidden from some query
    vec *q, *mixed;  // [size][vectors]
} Bundle;

INLINE void attend(int wide, Bundle *bundle, const Segment *segment) {
    vec scores[SEGMENT * WIDE], peak[WIDE], mass[WIDE], decay[WIDE];
    i64 count = segment->count;
    mix(wide, scores, count, segment->keys, segment->padded, 1, bundle->q, segment->size, NULL);
    int all_seen = segment->start >= bundle->all_see_from && segment->start + count <= bundle->all_see_until;
    for (i64 key = 0; !all_seen && key < count; key++)
        UNROLLED for (int v = 0; v < wide; v++) {
            int32_t token = segment->start + key;
            ints unseen = (token < bundle->first_visible[v]) | (token > bundle->last_visible[v]);
            scores[key * wide + v] = where(unseen, splat(-INFINITY), scores[key * wide + v]);
        }
    UNROLLED for (int v = 0; v < wide; v++) peak[v] = bundle->peak[v], mass[v] = splat(0);
    for (i64 key = 0; key < count; key++)
        UNROLLED for (int v = 0; v < wide; v++) peak[v] = larger(scores[key * wide + v], peak[v]);
    for (i64 key = 0; key < count; key++)
        UNROLLED for (int v = 0; v < wide; v++)
            mass[v] += scores[key * wide + v] = exponential(scores[key * wide + v] - peak[v]);
    UNROLLED for (int v = 0; v < wide; v++) {
        decay[v] = exponential(bundle->peak[v] - peak[v]);
        bundle->peak[v] = peak[v], bundle->mass[v] = mad(bundle->mass[v], decay[v], mass[v]);
    }
    mix(wide, bundle->mixed, segment->size, segment->values, 1, segment->padded, scores, count, decay);
}

INLINE i64 slot_of(const Attention *job, Extent extent, uint32_t token) {
    uint32_t size = job->block_size;
    return job->blocks ? job->blocks[extent.first_block + token / size] * (i64)size + token % size : extent.first_row + token;
}

INLINE i64 window_start(const Attention *job, i64 token) {
    return job->window && token >= job->window ? token - job->window + 1 : 0;
}

// One head of a token as float32, with zeros up to `padded`.
INLINE void widen(vec *to, Array from, i64 index, i64 size, i64 padded) {
    i64 i = 0;
    if (from.type == FLOAT32) for (; i + LANES <= size; i += LANES) *to++ = load(from, index + i, LANES);
    else if (from.type == BFLOAT16) for (; i + LANES <= size; i += LANES) *to++ = load(from, index + i, LANES);
    for (; i < padded; i += LANES) *to++ = i < size ? load(from, index + i, size - i) : splat(0);
}

// Blocks are scattered and a head's rows lie apart, so the hardware does not see them coming.
INLINE void prefetch(const Attention *job, i64 slot, i64 kv_head) {
    i64 item = size_of(job->keys.type), head = kv_head * job->size;
    for (i64 byte = 0; byte < job->size * item; byte += 64) {
        __builtin_prefetch(job->keys.start + (slot * job->key_stride + head) * item + byte);
        __builtin_prefetch(job->values.start + (slot * job->value_stride + head) * item + byte);
    }
}

static void attention_task(const void *argument, i64 index) {
    const Attention *job = argument;
    i64 parts = pieces(job->most_queries * job->group, TASK_QUERIES), kv_head = index / parts % job->kv_heads;
    Extent extent = job->extents[index / parts / job->kv_heads];
    // This rank may have only a part of the group. Query `n` is head `n % heads` of token `n / heads`.
    i64 first_head = kv_head ? kv_head * job->group - job->group_offset : 0;
    i64 heads = least((kv_head + 1) * job->group - job->group_offset, job->heads) - first_head;
    i64 first = index % parts * TASK_QUERIES, count = least(TASK_QUERIES, extent.queries * heads - first);
    if (count <= 0) return;

    i64 size = job->size, padded = 16 * pieces(size, 16), vectors = padded / LANES, past = extent.length - extent.queries;
    i64 wide = count <= 2 * LANES ? 1 : WIDE, each = wide * LANES, used = pieces(count, each);
    vec q[used][padded * wide], mixed[used][padded * wide], keys[SEGMENT][vectors], values[SEGMENT][vectors], row[vectors];
    float *numbers = (float *)row, scale = job->scale ? (float)job->scale : 1 / sqrtf(size);
    Bundle bundles[BUNDLES];
    memset(q, 0, sizeof q), memset(mixed, 0, sizeof mixed);
    for (i64 i = 0; i < used; i++) {
        bundles[i] = (Bundle){.q = q[i], .mixed = mixed[i], .all_see_until = extent.length};
        for (int v = 0; v < WIDE; v++) bundles[i].peak[v] = splat(FLOOR);
    }
    i64 length = 0;
    for (i64 n = 0; n < count; n++) {
        i64 token = (first + n) / heads, head = first_head + (first + n) % heads, lane = n % each;
        widen(row, job->q, (extent.first_row + token) * job->q_stride + head * size, size, padded);
        for (i64 i = 0; i < size; i++) ((float *)q[n / each])[i * each + lane] = numbers[i] * scale;
        Bundle *bundle = bundles + n / each;
        i64 ahead = job->ahead ? job->ahead[extent.first_row + token] : 0;
        i64 stop = job->blocks ? least(past + token + ahead + 1, extent.length) : extent.length;
        bundle->first_visible[lane / LANES][lane % LANES] = bundle->all_see_from = window_start(job, past + token);
        bundle->last_visible[lane / LANES][lane % LANES] = stop - 1;
        bundle->all_see_until = least(bundle->all_see_until, stop);
        if (stop > length) length = stop;
    }

    i64 earliest = window_start(job, past + first / heads);
    for (i64 start = earliest - earliest % SEGMENT; start < length; start += SEGMENT) {
        Segment segment = {(float *)keys, (float *)values, start, least(SEGMENT, length - start), size, padded};
        for (i64 i = 0; i < segment.count; i++) {
            if (start + i + AHEAD < length) prefetch(job, slot_of(job, extent, start + i + AHEAD), kv_head);
            i64 slot = slot_of(job, extent, start + i < earliest ? earliest : start + i);  // a freed one may hold NaN
            widen(keys[i], job->keys, slot * job->key_stride + kv_head * size, size, padded);
            widen(values[i], job->values, slot * job->value_stride + kv_head * size, size, padded);
        }
        memset(keys[segment.count], 0, (-segment.count & 7) * sizeof keys[0]);  // `mix` reads whole tiles
        for (i64 i = 0; i < used; i++)
            if (wide == 1) attend(1, bundles + i, &segment);
            else attend(WIDE, bundles + i, &segment);
    }

    for (i64 n = 0; n < count; n++) {
        i64 token = (first + n) / heads, head = first_head + (first + n) % heads, lane = n % each;
        i64 at = ((extent.first_row + token) * job->heads + head) * size;
        float mass = bundles[n / each].mass[lane / LANES][lane % LANES];
        for (i64 i = 0; i < size; i++) numbers[i] = ((float *)mixed[n / each])[i * each + lane];
        for (i64 i = 0; i < size; i += LANES) store(job->out, at + i, size - i, row[i / LANES] / mass);
    }
}

static Refusal check_extent(const Attention *job, Extent extent) {
    i64 first_row = extent.first_row, first_block = extent.first_block;
    if (first_row < 0 || extent.queries < 0 || extent.queries > extent.length || first_row + extent.queries > job->rows)
        return "A sequence's rows lie outside the batch.";
    if (!job->block_size) return NULL;
    i64 stop = first_block + pieces(extent.length, job->block_size), cache_blocks = job->cache_slots / job->block_size;
    if (first_block < 0 || stop > job->block_entries) return "A sequence is longer than its block table.";
    for (i64 entry = first_block; entry < stop; entry++)
        if (job->blocks[entry] < 0 || job->blocks[entry] >= cache_blocks) return "A block id lies outside the KV cache.";
    return NULL;
}

Refusal attention(const Attention *job) {
    for (i64 sequence = 0; sequence < job->sequences; sequence++) {
        Refusal refusal = check_extent(job, job->extents[sequence]);
        if (refusal) return refusal;
    }
    i64 parts = pieces(job->most_queries * job->group, TASK_QUERIES);
    share(attention_task, job, job->sequences * job->kv_heads * parts, job->threads);
    return NULL;
}
