// The gated delta net, token by token. A task takes one head through one sequence, with its matrix in the cache.
#include "activation.h"
#include "threads.h"

enum { FRESH = -1, CONTINUED = -2 };
enum { STRIP = 4 };  // vectors of a matrix's row that are summed side by side

typedef struct {
    Array projected, convolution, a_log, dt_bias, norm_weight, out;
    float *states;
    const int32_t *sources, *targets;
    i64 rows, key_heads, heads, group, group_offset, key_size, value_size, taps, slots, slot_stride, threads;
    double eps, length_eps;
} DeltaRule;

INLINE float number(Array array, i64 index) { return load(array, index, 1)[0]; }

static float sum_of_squares(const float *x, i64 count) {
    vec squares = {0};
    for (i64 i = 0; i < count; i += LANES) squares = mad(load(floats(x), i, count - i), load(floats(x), i, count - i), squares);
    return sum_of_lanes(squares);
}

// Decays one strip of the matrix, writes `value` at `key`, and replaces `value` by what `query` then reads.
static void update_strip(vec (*strip)[STRIP], i64 key_size, const float *query, const float *key, vec *value, float decay, float strength) {
    vec held[STRIP] = {0}, change[STRIP], read[STRIP] = {0};
    for (i64 k = 0; k < key_size; k++)
        UNROLLED for (int i = 0; i < STRIP; i++) held[i] = mad(strip[k][i], splat(key[k]), held[i]);
    UNROLLED for (int i = 0; i < STRIP; i++) change[i] = (value[i] - held[i] * decay) * strength;
    for (i64 k = 0; k < key_size; k++)
        UNROLLED for (int i = 0; i < STRIP; i++) {
            strip[k][i] = mad(splat(key[k]), change[i], strip[k][i] * decay);
            read[i] = mad(strip[k][i], splat(query[k]), read[i]);
        }
    UNROLLED for (int i = 0; i < STRIP; i++) value[i] = read[i];
}

static void delta_task(const void *argument, i64 index) {
    const DeltaRule *job = argument;
    i64 head = index / job->rows, row = index % job->rows, source = job->sources[row];
    if (source == CONTINUED) return;
    i64 key_size = job->key_size, value_size = job->value_size, taps = job->taps, channels = 2 * key_size + value_size;
    i64 keys = job->key_heads * key_size, values = job->heads * value_size, width = 2 * (keys + values + job->heads);
    i64 key_head = (head + job->group_offset) / job->group, cells = key_size * value_size, kept = (taps - 1) * channels;
    i64 firsts[] = {key_head * key_size, keys + key_head * key_size, 2 * keys + head * value_size};
    i64 sizes[] = {key_size, key_size, value_size}, strips = pieces(value_size, STRIP * LANES);
    float *states = job->states + head * (cells + kept);

    // Of the head's query, key and value, end to end. The inputs are oldest first.
    float weights[taps][channels], inputs[taps][channels], mixed[channels];
    for (i64 part = 0; part < 3; part++)
        for (i64 i = 0, count = sizes[part] * taps; i < count; i += LANES) {
            vec some = load(job->convolution, firsts[part] * taps + i, count - i);
            for (int lane = 0, tap = i % taps, channel = part * key_size + i / taps; lane < least(LANES, count - i); lane++) {
                weights[tap][channel] = some[lane];
                if (++tap == taps) tap = 0, channel++;
            }
        }
    vec matrix[strips][key_size][STRIP], value[strips * STRIP];
    if (source == FRESH || value_size % (STRIP * LANES)) memset(matrix, 0, sizeof matrix);
    memset(inputs, 0, sizeof inputs);
    if (source != FRESH) {
        const float *state = states + source * job->slot_stride;
        for (i64 k = 0; k < key_size; k++)
            for (i64 i = 0; i * LANES < value_size; i++)
                matrix[i / STRIP][k][i % STRIP] = load(floats(state), k * value_size + i * LANES, value_size - i * LANES);
        memcpy(inputs, state + cells, 4 * kept);
    }

    float rate = expf(number(job->a_log, head)), bias = number(job->dt_bias, head);
    do {
        for (i64 part = 0; part < 3; part++)
            for (i64 i = 0; i < sizes[part]; i += LANES) {
                vec latest = load(job->projected, row * width + firsts[part] + i, sizes[part] - i);
                store(floats(inputs[taps - 1]), part * key_size + i, sizes[part] - i, latest);
            }
        for (i64 i = 0; i < channels; i += LANES) {
            vec total = {0};
            for (i64 tap = 0; tap < taps; tap++)
                total = mad(load(floats(inputs[tap]), i, channels - i), load(floats(weights[tap]), i, channels - i), total);
            store(floats(mixed), i, channels - i, activate(total, SILU));
        }
        memmove(inputs, inputs + 1, 4 * kept);
        float *query = mixed, *key = mixed + key_size, length_eps = job->length_eps;
        float query_scale = 1 / sqrtf((sum_of_squares(query, key_size) + length_eps) * key_size);
        float key_scale = 1 / sqrtf(sum_of_squares(key, key_size) + length_eps);
        for (i64 k = 0; k < key_size; k++) query[k] *= query_scale, key[k] *= key_scale;
        memset(value, 0, sizeof value);
        memcpy(value, mixed + 2 * key_size, 4 * value_size);

        float strength = 1 / (1 + expf(-number(job->projected, (row + 1) * width - 2 * job->heads + head)));
        float step = number(job->projected, (row + 1) * width - job->heads + head) + bias;
        float decay = expf(-rate * (fmaxf(step, 0) + log1pf(expf(-fabsf(step)))));
        for (i64 i = 0; i < strips; i++) update_strip(matrix[i], key_size, query, key, value + i * STRIP, decay, strength);

        float scale = 1 / sqrtf(sum_of_squares((float *)value, value_size) / value_size + (float)job->eps);
        for (i64 i = 0; i < value_size; i += LANES) {
            i64 column = head * value_size + i, count = value_size - i;
            vec gate = activate(load(job->projected, row * width + 2 * keys + values + column, count), SILU);
            store(job->out, row * values + column, count, value[i / LANES] * scale * load(job->norm_weight, i, count) * gate);
        }
        if (job->targets[row] < 0) continue;
        float *state = states + job->targets[row] * job->slot_stride;
        for (i64 k = 0; k < key_size; k++)
            for (i64 i = 0; i * LANES < value_size; i++)
                store(floats(state), k * value_size + i * LANES, value_size - i * LANES, matrix[i / STRIP][k][i % STRIP]);
        memcpy(state + cells, inputs, 4 * kept);
    } while (++row < job->rows && job->sources[row] == CONTINUED);
}

Refusal delta_net(const DeltaRule *job) {
    for (i64 row = 0; row < job->rows; row++)
        if (job->sources[row] < (row ? CONTINUED : FRESH) || job->sources[row] >= job->slots || job->targets[row] >= job->slots)
            return "A slot lies outside the recurrent states.";
    i64 work = job->rows * job->heads * job->key_size * job->value_size;
    share(delta_task, job, job->heads * job->rows, work < WORTH_SHARING ? 1 : job->threads);
    return NULL;
}
