// Picks one token from each row of logits.
#include "threads.h"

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

Refusal pick_tokens(const Picking *job) {
    share_rows(pick_row, job, job->rows, job->vocabulary, job->threads);
    return NULL;
}
