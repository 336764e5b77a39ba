// The one file that is compiled, so that all kernels share one set of threads.
// Each kernel takes a struct of 8-byte fields, which `c_kernels.py` packs in the same order.
#include "attention.c"
#include "matmul.c"
#include "rowwise.c"

typedef void Kernel(const void *job);

void replay(Kernel *const *kernels, const void *const *jobs, int count) {
    for (int index = 0; index < count; index++) kernels[index](jobs[index]);
}
