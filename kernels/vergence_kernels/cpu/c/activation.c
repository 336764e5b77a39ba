// An activation or a gate on its own.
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

typedef struct {
    Array x, gates, out;
    i64 rows, width, gate_stride, threads;
} Gating;

static void gate_row(const void *argument, i64 row) {
    const Gating job = *(const Gating *)argument;
    for (i64 i = 0; i < job.width; i += LANES) {
        i64 at = row * job.width + i, count = job.width - i;
        store(job.out, at, count, times_sigmoid(load(job.x, at, count), load(job.gates, row * job.gate_stride + i, count)));
    }
}

Refusal sigmoid_gate(const Gating *job) {
    share_rows(gate_row, job, job->rows, job->width, job->threads);
    return NULL;
}
