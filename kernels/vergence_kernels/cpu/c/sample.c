// From logits to tokens, with no sort and no copy of a row. torch/sample.py says what is computed.
#include "threads.h"

enum { NONE = -1, NOT_FINITE = -1, TOP_LOGPROBS = 20, BIN_BITS = 11 };
static const float WEIGHT_SCALE = 0x1p40f;
// So many temperatures below the best, a token's weight is zero, and no noise can lift it to the top.
static const float NEGLIGIBLE = 28;

typedef struct {  // ROW in sample_params.py
    int32_t request_slot;
    float temperature;
    double top_p;
    int32_t top_k;
    float min_gap, repetition_penalty, presence_penalty, frequency_penalty;
    int32_t penalized, biased, top_logprobs, mask_row, forced;
    uint32_t key[2];
} __attribute__((packed)) SampleRow;

typedef struct {
    int32_t token;
    float logprob;
    int32_t top_ids[TOP_LOGPROBS];
    float top_values[TOP_LOGPROBS];
    float allowed_logprob;
} SampleResult;

typedef struct {
    const float *logits;
    const SampleRow *params;
    SampleResult *results;
    int32_t *last_tokens, *counts;
    const float *biases;
    const uint32_t *masks;
    i64 rows, row_stride, vocabulary, slots, mask_rows, mix_first, mix_second, threads;
} Sampling;

// One row's scores. Each pass over them computes them anew, which costs less than storing them.
typedef struct {
    SampleRow settings;
    i64 count;
    const float *logits, *biases;  // this and the next two may be null
    const int32_t *counts;
    const uint32_t *mask;
    float best;
} Scores;

INLINE vec floats_at(const void *start, i64 index, i64 count) { return load((Array){(char *)start, FLOAT32}, index, count); }

// -inf for a token that is masked or beyond the vocabulary.
INLINE vec scores_at(const Scores *row, i64 first) {
    const SampleRow *settings = &row->settings;
    i64 count = row->count - first;
    vec x = floats_at(row->logits, first, count);
    if (row->biases) x += floats_at(row->biases, first, count);
    if (row->counts) {
        ints seen = (ints)floats_at(row->counts, first, count);
        if (lane_bits(seen > 0)) {
            x = where(seen > 0, where(x > 0, x / settings->repetition_penalty, x * settings->repetition_penalty), x);
            x -= where(seen > 1, splat(settings->presence_penalty), splat(0));
            x -= settings->frequency_penalty * __builtin_convertvector(seen >> 1, vec);
        }
    }
    if (row->mask) x = where((row->mask[first / 32] >> first % 32 >> lane_numbers() & 1) != 0, x, splat(-INFINITY));
    return count < LANES ? where(lane_numbers() < (uint32_t)count, x, splat(-INFINITY)) : x;
}

#define EACH_LANE(lane, mask) \
    for (uint32_t left = lane_bits(mask), lane; left && (lane = __builtin_ctz(left), 1); left &= left - 1)

// Sets `best`, and returns whether the logits are all finite.
static int find_best(Scores *row) {
    vec peak = splat(-INFINITY);
    ints wild = {0};
    for (i64 first = 0; first < row->count; first += LANES) {
        peak = larger(scores_at(row, first), peak);
        wild |= floats_at(row->logits, first, row->count - first) * 0 != 0;
    }
    row->best = -INFINITY;
    for (int lane = 0; lane < LANES; lane++) row->best = fmaxf(row->best, peak[lane]);
    return !lane_bits(wild);
}

static int32_t first_best(const Scores *row) {
    for (i64 first = 0; first < row->count; first += LANES)
        EACH_LANE(lane, scores_at(row, first) == row->best) return first + lane;
    return 0;
}

// Integers that are ordered as the scores are. Adding zero makes -0 and 0 one score.
INLINE ints ordinals(vec x) {
    ints bits = (ints)(x + 0);
    return bits ^ (bits >> 31 & INT32_MAX);
}

INLINE float score_of(int32_t ordinal) { return ((vec)((ints){ordinal} ^ (ordinal >> 31 & INT32_MAX)))[0]; }
INLINE vec weights_of(const Scores *row, vec x) { return exponential((x - row->best) / row->settings.temperature) * WEIGHT_SCALE; }

typedef struct {
    float floor;  // the least score that passes
    i64 excess;   // how many of the tokens that tie there were more than asked for
} Cut;

// Narrows a cut to the top k tokens, or to those with the share p of its weight. Each pass sums the tokens that are
// still in question into bins of scores, and keeps only the bin in which the goal is reached: three passes at most.
INLINE Cut narrow(const Scores *row, Cut cut, int by_weight) {
    i64 low = ordinals(splat(cut.floor))[0], high = ordinals(splat(row->best))[0], bins[1 << BIN_BITS];
    i64 goal = by_weight ? NONE : row->settings.top_k;
    for (int shift = 1; shift;) {
        for (shift = 0; (high - low) >> shift >> BIN_BITS;) shift++;
        i64 bin = (high - low) >> shift;
        memset(bins, 0, (bin + 1) * sizeof *bins);
        for (i64 first = 0; first < row->count; first += LANES) {
            vec x = scores_at(row, first);
            ints places = ordinals(x), in_question = (places >= (int32_t)low) & (places <= (int32_t)high);
            if (!lane_bits(in_question)) continue;
            vec amounts = by_weight ? weights_of(row, x) : splat(1);
            EACH_LANE(lane, in_question) bins[(places[lane] - low) >> shift] += (i64)amounts[lane];
        }
        if (goal == NONE) {
            i64 total = -cut.excess * (i64)weights_of(row, splat(cut.floor))[0];
            for (i64 each = 0; each <= bin; each++) total += bins[each];
            goal = total * row->settings.top_p;
        }
        for (; bin >= 0 && bins[bin] < goal; bin--) goal -= bins[bin];
        if (bin < 0) return cut;  // fewer than k tokens are left
        low += bin << shift, high = least(high, low + ((i64)1 << shift) - 1);
        if (!shift) cut = (Cut){score_of(low), bins[bin] - goal};
    }
    return cut;
}

INLINE words scramble(const Sampling *job, words bits) {
    bits = (bits ^ bits >> 16) * (uint32_t)job->mix_first;
    bits = (bits ^ bits >> 15) * (uint32_t)job->mix_second;
    return bits ^ bits >> 15;
}

static int32_t draw(const Sampling *job, const Scores *row) {
    const SampleRow *settings = &row->settings;
    float temperature = settings->temperature, best = -INFINITY;
    if (!temperature || !isfinite(row->best)) return first_best(row);
    Cut cut = {row->best + fmaxf(settings->min_gap, -NEGLIGIBLE * temperature), 0};
    if (settings->top_k) cut = narrow(row, cut, 0);
    if (settings->top_p < 1) cut = narrow(row, cut, 1);

    int32_t token = 0;
    for (i64 first = 0; first < row->count; first += LANES) {
        vec x = scores_at(row, first);
        if (!lane_bits(x >= cut.floor)) continue;
        words bits = scramble(job, scramble(job, ((uint32_t)first + lane_numbers()) ^ settings->key[0]) ^ settings->key[1]);
        // All but one draw in 256 add less than 5.6 temperatures. That rules out most tokens without a logarithm.
        EACH_LANE(lane, (x >= cut.floor) & ((bits >> 24 == 255) | (x + 5.6f * temperature >= best))) {
            float noisy = x[lane] - temperature * logf(-logf(((bits[lane] >> 9) + 0.5f) * 0x1p-23f));
            if (noisy > best) best = noisy, token = first + lane;
        }
    }
    return token;
}

// Returns the token's, and writes those of the `top` likeliest.
static float log_probabilities(Scores *raw, i64 top, SampleResult *result) {
    find_best(raw);
    double sum = 0;
    float *values = result->top_values;
    for (i64 place = 0; place < top; place++) values[place] = -INFINITY;
    for (i64 start = 0; start < raw->count; start += 64 * LANES) {  // short sums in float32, the long one in float64
        vec sums = {0};
        for (i64 first = start; first < least(start + 64 * LANES, raw->count); first += LANES) {
            vec x = scores_at(raw, first);
            sums += exponential(x - raw->best);
            if (top) EACH_LANE(lane, x > values[top - 1]) {
                i64 place = top - 1;
                if (x[lane] <= values[place]) continue;
                for (; place && x[lane] > values[place - 1]; place--)
                    values[place] = values[place - 1], result->top_ids[place] = result->top_ids[place - 1];
                values[place] = x[lane], result->top_ids[place] = first + lane;
            }
        }
        sum += sum_of_lanes(sums);
    }
    float log_sum = log(sum);
    for (i64 place = 0; place < top; place++) values[place] = values[place] - raw->best - log_sum;
    return raw->logits[result->token] - raw->best - log_sum;
}

static void sample_row(const void *argument, i64 index) {
    const Sampling *job = argument;
    SampleRow settings = job->params[index];
    SampleResult *result = job->results + index;
    *result = (SampleResult){0};
    if (settings.request_slot == NONE) return;
    i64 vocabulary = job->vocabulary, own = settings.request_slot * vocabulary;
    Scores raw = {settings, vocabulary, job->logits + index * job->row_stride}, scores = raw;
    if (settings.biased) scores.biases = job->biases + own;
    if (settings.penalized) scores.counts = job->counts + own;
    if (settings.mask_row != NONE) scores.mask = job->masks + settings.mask_row * pieces(vocabulary, 32);

    int finite = find_best(&scores);
    if (finite) result->token = settings.forced == NONE ? draw(job, &scores) : settings.forced;
    if (finite && settings.top_logprobs != NONE) {
        result->logprob = log_probabilities(&raw, least(settings.top_logprobs, vocabulary), result);
        if ((raw.mask = scores.mask)) result->allowed_logprob = log_probabilities(&raw, 0, result);
    }
    job->last_tokens[settings.request_slot] = result->token;
    if (settings.penalized) job->counts[own + result->token] += 2;
    if (!finite) result->token = NOT_FINITE;
}

Refusal sample(const Sampling *job) {
    for (const SampleRow *row = job->params; row < job->params + job->rows; row++) {
        if (row->request_slot == NONE) continue;
        if (row->request_slot < 0 || row->request_slot >= job->slots) return "A request slot is out of range.";
        if (row->mask_row < NONE || row->mask_row >= job->mask_rows) return "A mask's row is out of range.";
        if (row->forced < NONE || row->forced >= job->vocabulary) return "A forced token is outside the vocabulary.";
        if (row->top_logprobs < NONE || row->top_logprobs > TOP_LOGPROBS) return "top_logprobs is out of range.";
    }
    share_rows(sample_row, job, job->rows, job->vocabulary, job->threads);
    return NULL;
}
