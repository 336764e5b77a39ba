// Products with a weight that is laid out in *panels*, and widened to float32 in registers.
//
// A panel holds two vectors' worth of the weight's rows, column after column. So each lane sums one output, along the
// depth in order, and no tile shape, batch, shard or thread count can change its bits.
#include <sys/mman.h>

#include "activation.h"
#include "product.h"
#include "quantized.h"
#include "threads.h"

enum { RUN = 64 };  // sums start afresh every RUN terms, which keeps long ones accurate
enum { X_BYTES = 192 << 10 };  // of `x`, which stay in the second-level cache

i64 lanes(void) { return LANES; }

// Only whole huge pages can be had, so the rest of the span is left out.
void prefer_huge_pages(intptr_t address, i64 bytes) {
#ifdef MADV_HUGEPAGE
    const i64 page = 2 << 20, start = pieces(address, page) * page, stop = (address + bytes) / page * page;
    if (start < stop) madvise((void *)start, stop - start, MADV_HUGEPAGE);
#endif
}

INLINE i64 first_output(const Weight *weight, i64 panel, i64 half) {
    return (weight->gated ? panel : 2 * panel + half) * LANES;
}

// Where a lane sits in a column. bfloat16's two vectors are interleaved, so that a shift and a mask widen them.
INLINE i64 place(i64 type, i64 half, i64 lane) { return type == BFLOAT16 ? 2 * lane + half : half * LANES + lane; }

INLINE void copy_strided(char *to, i64 to_step, const char *from, i64 from_step, i64 count, i64 type) {
    if (type == FLOAT32) for (i64 i = 0; i < count; i++) memcpy(to + 4 * i * to_step, from + 4 * i * from_step, 4);
    else for (i64 i = 0; i < count; i++) memcpy(to + 2 * i * to_step, from + 2 * i * from_step, 2);
}

typedef struct {
    Weight weight;
    char *matrix;
    i64 threads;
} Arranging;

static void arrange_panel(const void *argument, i64 panel) {
    const Arranging *job = argument;
    const Weight *weight = &job->weight;
    i64 type = weight->values.type, size = size_of(type), depth = weight->stride;
    char *target = weight->values.start + panel * depth * 2 * LANES * size;
    memset(target, 0, depth * 2 * LANES * size);
    for (i64 half = 0; half < 2; half++)
        for (i64 lane = 0, output = first_output(weight, panel, half); lane < least(LANES, weight->outputs - output); lane++) {
            const char *row = job->matrix + (weight->gated * half * weight->outputs + output + lane) * depth * size;
            copy_strided(target + place(type, half, lane) * size, 2 * LANES, row, 1, depth, type);
        }
}

Refusal arrange(const Arranging *job) {
    share(arrange_panel, job, job->weight.panels, job->threads);
    return NULL;
}

typedef struct {
    Weight weight;
    char *out;
    const i64 *rows;
    i64 count, threads;
} LookUp;

Refusal look_up(const LookUp *job) {
    i64 type = job->weight.values.type, size = size_of(type), depth = job->weight.stride;
    for (i64 index = 0; index < job->count; index++) {
        i64 row = job->rows[index], at = row / (2 * LANES) * depth * 2 * LANES + place(type, row / LANES % 2, row % LANES);
        if (row < 0 || row >= job->weight.outputs) return "A token id lies outside the embedding.";
        copy_strided(job->out + index * depth * size, 1, job->weight.values.start + at * size, 2 * LANES, depth, type);
    }
    return NULL;
}

typedef struct {
    Array x;
    char *out;
    const int32_t *columns;
    i64 rows, width, count, threads;
} Taking;

static void take_row(const void *argument, i64 row) {
    const Taking job = *(const Taking *)argument;
    for (i64 i = 0, size = size_of(job.x.type); i < job.count; i++)
        copy_strided(job.out + (row * job.count + i) * size, 0, job.x.start + (row * job.width + job.columns[i]) * size, 0, 1, job.x.type);
}

Refusal take_columns(const Taking *job) {
    for (i64 i = 0; i < job->count; i++)
        if (job->columns[i] < 0 || job->columns[i] >= job->width) return "A column lies outside the rows.";
    share_rows(take_row, job, job->rows, job->count, job->threads);
    return NULL;
}

// Adds to `sums[row][2 * panel + half]`. The first three arguments are constants, so the running sums are registers.
INLINE void tile(int rows, int panels, int type, const Product *job, const float *x, const char *w, vec (*sums)[4]) {
    i64 depth = job->weight.depth, step = 2 * LANES * size_of(type), apart = job->weight.panels / 2 * depth * step;
    for (i64 start = job->start; start < job->stop; start += RUN) {
        vec run[TILE_ROWS][4];
        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int i = 0; i < 2 * panels; i++) run[row][i] = splat(0);
        _Pragma("GCC unroll 2") for (i64 k = start, stop = least(start + RUN, job->stop); k < stop; k++)
            UNROLLED for (int panel = 0; panel < panels; panel++) {
                char *column = (char *)w + panel * apart + k * step;
                vec first, second;
                if (type == BFLOAT16) {
                    words both = (words)load((Array){column, FLOAT32}, 0, LANES);
                    first = (vec)(both << 16), second = (vec)(both & 0xffff0000);
                } else {
                    first = load((Array){column, type}, 0, LANES), second = load((Array){column, type}, LANES, LANES);
                }
                UNROLLED for (int row = 0; row < rows; row++) {
                    vec factor = splat(x[row * depth + k]);
                    run[row][2 * panel] = mad(factor, first, run[row][2 * panel]);
                    run[row][2 * panel + 1] = mad(factor, second, run[row][2 * panel + 1]);
                }
            }
        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int i = 0; i < 2 * panels; i++) sums[row][i] += run[row][i];
    }
}

// Panel `pair` and its partner in the weight's second half: both at once, if the registers suffice.
INLINE void tile_pair(int rows, int type, const Product *job, const float *x, i64 pair, vec (*sums)[4]) {
    i64 panel_bytes = job->weight.depth * 2 * LANES * size_of(type);
    int together = 5 * rows + 2 <= REGISTERS ? 2 : 1;
    for (int done = 0; done < 2; done += together) {
        const char *w = job->weight.values.start + (pair + done * job->weight.panels / 2) * panel_bytes;
        tile(rows, together, type, job, x, w, (vec(*)[4])(sums[0] + 2 * done));
    }
}

INLINE void tile_of_type(int rows, const Product *job, const float *x, i64 pair, vec (*sums)[4]) {
    if (job->weight.values.type == BFLOAT16) tile_pair(rows, BFLOAT16, job, x, pair, sums);
    else if (job->weight.values.type == FLOAT16) tile_pair(rows, FLOAT16, job, x, pair, sums);
    else tile_pair(rows, FLOAT32, job, x, pair, sums);
}

static __attribute__((noinline)) void any_tile(i64 rows, const Product *job, const float *x, i64 pair, vec (*sums)[4]) {
    if (job->weight.levels) return quantized_tile(rows, job, x, pair, sums);
    switch (rows) {
        case 1: tile_of_type(1, job, x, pair, sums); break;
        case 2: tile_of_type(2, job, x, pair, sums); break;
        case 3: tile_of_type(3, job, x, pair, sums); break;
        case 4: tile_of_type(4, job, x, pair, sums); break;
        case 5: tile_of_type(5, job, x, pair, sums); break;
        default: tile_of_type(TILE_ROWS, job, x, pair, sums);
    }
}

static void finish(const Product *job, i64 row, i64 panel, const vec *sums) {
    const Weight *weight = &job->weight;
    for (i64 half = 0; half < 2 - weight->gated; half++) {
        i64 output = first_output(weight, panel, half), count = weight->outputs - output;
        if (count <= 0) return;
        vec y = job->bias.start ? sums[half] + load(job->bias, output, count) : sums[half];
        y = activate(y, job->activation);
        if (weight->gated) y *= job->bias.start ? sums[1] + load(job->bias, weight->outputs + output, count) : sums[1];
        store(job->out, row * weight->outputs + output, count, y);
    }
}

// The rows that meet the whole weight before the next ones do: at least enough to hide the reading of it.
static i64 band_rows(const Product *job) {
    i64 tiles = X_BYTES / (4 * TILE_ROWS * (job->stop - job->start) + 1);
    i64 bands = pieces(job->rows, TILE_ROWS * (tiles < 11 ? 11 : tiles));
    return TILE_ROWS * pieces(job->rows, TILE_ROWS * bands);
}

static void product_task(const void *argument, i64 index) {
    const Product *job = argument;
    i64 pairs = job->weight.panels / 2, pair = index % pairs, band = band_rows(job), first = index / pairs * band;
    for (i64 row = first; row < least(first + band, job->rows); row += TILE_ROWS) {
        i64 rows = least(TILE_ROWS, job->rows - row);
        vec sums[TILE_ROWS][4];
        UNROLLED for (int i = 0; i < TILE_ROWS; i++) sums[i][0] = sums[i][1] = sums[i][2] = sums[i][3] = splat(0);
        any_tile(rows, job, job->x + row * job->weight.depth, pair, sums);
        for (i64 i = 0; i < rows; i++) finish(job, row + i, pair, sums[i]), finish(job, row + i, pairs + pair, sums[i] + 2);
    }
}

Refusal product(const Product *job) {
    if (job->rounded) share_rows(round_row, job, job->rows, job->stop - job->start, job->threads);
    if (job->rows) share(product_task, job, pieces(job->rows, band_rows(job)) * (job->weight.panels / 2), job->threads);
    return NULL;
}
