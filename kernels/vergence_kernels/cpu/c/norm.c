// Adds a branch to the residual stream, and normalises the sum.
#include "threads.h"

typedef struct {
    Array residual, weight, bias, branch, branch_bias, branch_scale, branch_weight, sum_scale, out;
    i64 rows, width, k_splits, centered, unit_offset, threads;
    double eps;
} AddNorm;

INLINE vec branch_at(const AddNorm *job, i64 at, i64 i) {
    i64 count = job->width - i;
    vec total = load(job->branch, at + i, count);
    for (i64 split = 1; split < job->k_splits; split++)
        total += load(job->branch, split * job->rows * job->width + at + i, count);
    return job->branch_bias.start ? total + load(job->branch_bias, i, count) : total;
}

static void add_norm_row(const void *argument, i64 row) {
    const AddNorm *job = argument;
    i64 width = job->width, at = row * width;
    vec sum = {0}, squares = {0}, branch_squares = {0};
    for (i64 i = 0; job->branch_weight.start && i < width; i += LANES) {
        vec total = branch_at(job, at, i);
        branch_squares = mad(total, total, branch_squares);
    }
    float shrink = 1 / sqrtf(sum_of_lanes(branch_squares) / width + (float)job->eps);
    for (i64 i = 0; i < width; i += LANES) {
        i64 count = width - i;
        if (job->branch.start) {
            vec total = branch_at(job, at, i);
            if (job->branch_weight.start) total *= shrink * (load(job->branch_weight, i, count) + (float)job->unit_offset);
            if (job->branch_scale.start) total *= load(job->branch_scale, i, count);
            total += load(job->residual, at + i, count);
            store(job->residual, at + i, count, job->sum_scale.start ? total * load(job->sum_scale, 0, 1)[0] : total);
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
        vec gains = load(job->weight, i, width - i) + (float)job->unit_offset;
        vec y = (load(job->residual, at + i, width - i) - mean) * scale * gains;
        store(job->out, at + i, width - i, job->bias.start ? y + load(job->bias, i, width - i) : y);
    }
}

Refusal add_norm(const AddNorm *job) {
    share_rows(add_norm_row, job, job->rows, job->width, job->threads);
    return NULL;
}
