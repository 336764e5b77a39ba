// Tiles for a quantized weight, whose panels hold 32-bit words. For each group, a row has its scale and then its levels.
//
// A word holds four neighbouring columns in its bytes; in 4 bits, the high nibbles hold the next four. That is the order
// in which integer dot products take them.
#pragma once
#include "product.h"

enum { PREFETCHED = 2048 };  // bytes

INLINE words word_at(const char *panel, i64 word, int half) {
    return (words)load(floats(panel), (2 * word + half) * LANES, LANES);
}

INLINE vec scale_of(int levels, words word) { return (vec)(levels == INT4 ? word & ~15u : word); }
INLINE vec zero_point_of(words word) { return __builtin_convertvector((ints)(word & 15), vec); }

INLINE vec level_of(int levels, words word, int column, vec zero_point) {
    if (levels == INT4) return __builtin_convertvector((ints)(word >> (8 * (column % 4) + 4 * (column / 4)) & 15), vec) - zero_point;
    ints on_top = (ints)(word << (24 - 8 * column));
    if (levels == INT8) return __builtin_convertvector(on_top >> 24, vec);
    return (vec)((words)(on_top >> 4) & 0x87f00000) * 0x1p120f;  // the same bits in float32, and the exponents' difference
}

// One group of `vectors` vectors of the weight's rows, with `x` as it is. `w` has a place for each panel.
INLINE void exact_group(int rows, int vectors, int levels, const Product *job, const float *x, const char **w, vec (*sums)[4]) {
    int per_word = levels == INT4 ? 8 : 4;
    vec run[TILE_ROWS][4], zero_points[4];
    UNROLLED for (int i = 0; i < vectors; i++) {
        zero_points[i] = zero_point_of(word_at(w[i / 2], 0, i % 2));
        UNROLLED for (int row = 0; row < rows; row++) run[row][i] = splat(0);
    }
    for (i64 word = 1; word <= job->weight.group_size / per_word; word++, x += per_word)
        UNROLLED for (int column = 0; column < per_word; column++) {
            vec own[4];
            UNROLLED for (int i = 0; i < vectors; i++) own[i] = level_of(levels, word_at(w[i / 2], word, i % 2), column, zero_points[i]);
            UNROLLED for (int row = 0; row < rows; row++)
                UNROLLED for (int i = 0; i < vectors; i++) run[row][i] = mad(splat(x[row * job->weight.depth + column]), own[i], run[row][i]);
            UNROLLED for (int row = 0; row < rows; row++)
                UNROLLED for (int i = 0; i < vectors; i++) IN_REGISTER(run[row][i]);
        }
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int i = 0; i < vectors; i++) sums[row][i] = mad(run[row][i], scale_of(levels, word_at(w[i / 2], 0, i % 2)), sums[row][i]);
}

// Four products more for each lane. 8-bit levels are made unsigned where there is an instruction for that, and the sum
// is then off as if they had a zero point. Without one, 4-bit products are summed as pairs of shorts.
#ifdef BYTE_DOT
enum { INT8_OFFSET = 128 };
INLINE ints add_products(int levels, ints run, bytes own, bytes x) { return BYTE_DOT(run, levels == INT8 ? own ^ INT8_MIN : own, x); }
INLINE ints total_of(int levels, ints run) { return run; }
#else
enum { INT8_OFFSET = 0 };
INLINE ints add_products(int levels, ints run, bytes own, bytes x) {
    if (levels == INT4) return (ints)((shorts)run + byte_products(own, x));  // which one piece cannot overflow
    return run + sums_of_pairs(byte_products(with_sign(own, own), with_sign(x, own)));
}
INLINE ints total_of(int levels, ints run) { return levels == INT4 ? sums_of_pairs((shorts)run) : run; }
#endif

// `exact_group` with `x` rounded. Whole numbers add up exactly, so only the order of the pieces matters for the bits.
INLINE void rounded_group(int rows, int vectors, int levels, const Product *job, const Rounded *x, const char **w, vec (*sums)[4]) {
    i64 apart = job->weight.depth / ROUNDED, words_each = levels == INT4 ? 4 : 8;
    for (i64 piece = 0; piece < job->weight.group_size / ROUNDED; piece++, x++) {
        ints run[TILE_ROWS][4];
        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int i = 0; i < vectors; i++) run[row][i] = (ints){0};
        _Pragma("GCC unroll 2") for (int four = 0; four < ROUNDED / 4; four++)
            UNROLLED for (int i = 0; i < vectors; i++) {
                words word = word_at(w[i / 2], 1 + piece * words_each + (levels == INT4 ? four / 2 : four), i % 2);
                bytes own = (bytes)(levels == INT4 ? word >> 4 * (four % 2) & 0x0f0f0f0f : word);
                UNROLLED for (int row = 0; row < rows; row++) {
                    int32_t factors;
                    memcpy(&factors, x[row * apart].levels + 4 * four, 4);
                    run[row][i] = add_products(levels, run[row][i], own, (bytes)(factors + (ints){0}));
                    IN_REGISTER(run[row][i]);
                }
            }
        UNROLLED for (int i = 0; i < vectors; i++) {
            words word = word_at(w[i / 2], 0, i % 2);
            UNROLLED for (int row = 0; row < rows; row++) {
                vec dot = __builtin_convertvector(total_of(levels, run[row][i]), vec);
                if (levels == INT4 || INT8_OFFSET) dot = mad(levels == INT4 ? zero_point_of(word) : splat(INT8_OFFSET), splat(-x[row * apart].sum), dot);
                sums[row][i] = mad(dot, scale_of(levels, word) * x[row * apart].scale, sums[row][i]);
            }
        }
    }
}

// Panel `pair` and its partner in the weight's second half: both at once, if the registers suffice.
INLINE void groups(int rows, int levels, int rounded, const Product *job, const float *x, i64 pair, vec (*sums)[4]) {
    const Weight *weight = &job->weight;
    i64 panel_bytes = weight->stride * 8 * LANES, size = weight->group_size, group_bytes = panel_bytes / (weight->depth / size);
    int together = 8 * rows <= REGISTERS ? 2 : 1;
    for (int done = 0; done < 2; done += together) {
        const char *first = weight->values.start + (pair + done * weight->panels / 2) * panel_bytes + job->start / size * group_bytes;
        vec(*own)[4] = (vec(*)[4])(sums[0] + 2 * done);
        for (i64 k = job->start; k < job->stop; k += size, first += group_bytes) {
            const char *w[] = {first, first + (together - 1) * weight->panels / 2 * panel_bytes};
            // Small matrices end before the CPU has noticed that they are read in a line.
            for (i64 at = 0; job->rows <= FEW_ROWS && at < group_bytes; at += 64) __builtin_prefetch(w[0] + PREFETCHED + at), __builtin_prefetch(w[1] + PREFETCHED + at);
            if (rounded) rounded_group(rows, 2 * together, levels, job, job->rounded + (x + k - job->x) / ROUNDED, w, own);
            else exact_group(rows, 2 * together, levels, job, x + k, w, own);
        }
    }
}

INLINE void groups_of_kind(int rows, const Product *job, const float *x, i64 pair, vec (*sums)[4]) {
    if (job->weight.levels == FP8) groups(rows, FP8, 0, job, x, pair, sums);
    else if (job->weight.levels == INT8) job->rounded ? groups(rows, INT8, 1, job, x, pair, sums) : groups(rows, INT8, 0, job, x, pair, sums);
    else job->rounded ? groups(rows, INT4, 1, job, x, pair, sums) : groups(rows, INT4, 0, job, x, pair, sums);
}

// In few sizes of tile, since each size is compiled for every kind.
static __attribute__((noinline)) void quantized_tile(i64 rows, const Product *job, const float *x, i64 pair, vec (*sums)[4]) {
    for (i64 done; rows; rows -= done, x += done * job->weight.depth, sums += done)
        if (rows == 6 && (REGISTERS > 16 || !job->rounded)) groups_of_kind(6, job, x, pair, sums), done = 6;
        else if (rows >= 3 && rows != 4) groups_of_kind(3, job, x, pair, sums), done = 3;
        else if (rows >= 2) groups_of_kind(2, job, x, pair, sums), done = 2;
        else groups_of_kind(1, job, x, pair, sums), done = 1;
}

// A piece with NaN or infinity gets a scale of NaN, so that the fault stays visible.
static void round_row(const void *argument, i64 row) {
    const Product *job = argument;
    for (i64 at = row * job->weight.depth + job->start; at < row * job->weight.depth + job->stop; at += ROUNDED) {
        vec sizes = splat(0), faults = splat(0), sums = splat(0);
        for (int i = 0; i < ROUNDED; i += LANES) {
            vec x = load(floats(job->x), at + i, LANES);
            sizes = larger(sizes, (vec)((words)x & 0x7fffffff)), faults += x * 0;
        }
        float peak = 0x1p-100f;
        for (int lane = 0; lane < LANES; lane++) peak = sizes[lane] > peak ? sizes[lane] : peak;
        Rounded *piece = job->rounded + at / ROUNDED;
        for (int i = 0; i < ROUNDED; i += LANES) {
            vec shifted = load(floats(job->x), at + i, LANES) * (127 / peak) + 0x1.8p23f;  // whose lowest bits are the level
            for (int lane = 0; lane < LANES; lane++) piece->levels[i + lane] = ((words)shifted)[lane];
            sums += shifted - 0x1.8p23f;
        }
        piece->scale = peak / 127 + sum_of_lanes(faults), piece->sum = sum_of_lanes(sums);
    }
}
