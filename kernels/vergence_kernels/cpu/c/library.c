// The one file that is compiled, so that all kernels share one set of threads.
// Each kernel takes one struct, which the Python file of the same name declares too. A test holds the two together.
#include "activation.c"
#include "attention.c"
#include "delta_net.c"
#include "matmul.c"
#include "experts.c"  // after matmul.c, whose tiles it uses
#include "norm.c"
#include "rotary.c"
#include "sample.c"

typedef Refusal Kernel(const void *job);

typedef struct {
    Kernel *const *kernels;
    const void *const *jobs;
    i64 count, threads;
} Replay;

Refusal replay(const Replay *job) {
    Refusal refusal = NULL;
    for (i64 index = 0; index < job->count && !refusal; index++) refusal = job->kernels[index](job->jobs[index]);
    return refusal;
}
