// The activations, for a product to end with or on their own.
#pragma once
#include "vectors.h"

enum { PLAIN, SILU, GELU, GELU_TANH, QUICK_GELU };

INLINE vec times_sigmoid(vec x, vec of) { return x / (1 + exponential(-larger(splat(-88), of))); }

INLINE vec activate(vec x, i64 kind) {
    if (kind == PLAIN) return x;
    if (kind == SILU) return times_sigmoid(x, x);
    if (kind == QUICK_GELU) return times_sigmoid(x, 1.702f * x);
    if (kind == GELU_TANH) return times_sigmoid(x, x * mad(x * x, splat(0.0713548163f), splat(1.59576912f)));
    // The normal distribution's tail, by formula 7.1.26 of Abramowitz and Stegun.
    const float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f, 0};
    vec t = 1 / mad(larger(x, -x), splat(0.3275911f * 0.707106781f), splat(1)), series = splat(1.061405429f);
    UNROLLED for (int term = 0; term < 5; term++) series = mad(series, t, splat(terms[term]));
    vec tail = 0.5f * series * exponential(-0.5f * x * x);
    return x * where(x < 0, tail, 1 - tail);
}
