// An activation on its own, after PyTorch's product.
#include "activation.h"
#include "threads.h"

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

Refusal activate_rows(const Activating *job) {
    share_rows(activate_row, job, job->rows, job->width, job->threads);
    return NULL;
}
