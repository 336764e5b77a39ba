// activation(x @ weight.T + bias) for up to 64 rows, which is bound by reading the weight.
//
// A block takes COLUMNS rows of the weight, over one of SPLITS spans of the summed axis. One thread feeds shared memory
// through the copy engine, and fills it with weights before the kernel ahead has ended. One warpgroup multiplies.
//
// Defined by the caller, besides those two: SLOTS of the ring, ACTIVATION, GATED, and FLOATS for a result in float32.

constexpr int ROWS = 64, OUTPUTS = GATED ? COLUMNS / 2 : COLUMNS;  // a gated tile is half gate, half what it multiplies
using InputTile = Tile<ROWS, SLAB>;
using WeightTile = Tile<COLUMNS, SLAB>;

struct Shared {
    char inputs[SLOTS][InputTile::BYTES], weights[SLOTS][WeightTile::BYTES];
    Ring<SLOTS> ring;

    INLINE InputTile input(u32 number) { return {shared_address(inputs) + number % SLOTS * InputTile::BYTES}; }
    INLINE WeightTile weight(u32 number) { return {shared_address(weights) + number % SLOTS * WeightTile::BYTES}; }
};

extern "C" __global__ void __launch_bounds__(WARPGROUP + 32, 2) few_rows_matmul(
    const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight, const Half* bias, void* out, int rows,
    int columns, int depth) {
    extern __shared__ __align__(1024) char memory[];
    Shared& shared = *(Shared*)memory;
    if (threadIdx.x == 0) shared.ring.init(1);
    __syncthreads();

    const int split = blockIdx.x % SPLITS, first_column = blockIdx.x / SPLITS * OUTPUTS, slabs = (depth + SLAB - 1) / SLAB;
    const int first = split * slabs / SPLITS, steps = (split + 1) * slabs / SPLITS - first;
    if (uniform(threadIdx.x / WARPGROUP)) {
        if (!elected()) return;
        auto copy_weight = [&](int step) {
            Barrier& barrier = shared.ring.reserve(step, InputTile::BYTES + WeightTile::BYTES);
            const u32 target = shared.weight(step).address;
            copy_box(target, weight, barrier, (first + step) * SLAB, first_column);
            if (GATED) copy_box(target + WeightTile::BYTES / 2, weight, barrier, (first + step) * SLAB, columns + first_column);
        };
#pragma unroll 1
        for (int step = 0; step < min(steps, SLOTS); step++) copy_weight(step);
        await_inputs();
#pragma unroll 1
        for (int step = 0; step < steps; step++) {
            if (step >= SLOTS) copy_weight(step);
            copy_box(shared.input(step).address, x, shared.ring.filled[step % SLOTS], (first + step) * SLAB, 0);
        }
        return;
    }

    u32 biases[COLUMNS / 8] = {};
#pragma unroll
    for (int i = 0; i < COLUMNS / 8; i++) {
        const int column = first_column + column_of(i * 4 % (OUTPUTS / 2));
        if (bias && column < columns) biases[i] = __ldg((const u32*)(bias + i / (OUTPUTS / 8) * columns + column));
    }
    await_inputs();
    float sums[COLUMNS / 2];
    discard(sums);
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
        shared.ring.wait(step);
        begin_products();
#pragma unroll
        for (int at = 0; at < SLAB; at += 16)
            multiply(sums, shared.input(step).columns(at), shared.weight(step).columns(at), step > 0 || at > 0);
        commit_products();
        await_products<0>();  // the tensor cores have time to spare, and the slot is better refilled at once
        shared.ring.release(step);
    }
    pin(sums);

    auto biased = [&](int i) { return float2{sums[i] + unpack(biases[i / 4]).x, sums[i + 1] + unpack(biases[i / 4]).y}; };
#pragma unroll
    for (int i = 0; i < OUTPUTS / 2; i += 2) {
        const int row = upper_row() + 8 * row_of(i), column = first_column + column_of(i);
        const float2 gate = biased(i), up = GATED ? biased(i + GATED * OUTPUTS / 2) : float2{1, 1};
        const float2 y = {ACTIVATION(gate.x) * up.x, ACTIVATION(gate.y) * up.y};
        const u64 place = ((u64)(split * rows + row) * columns + column) / 2;
        if (row >= rows || column >= columns) continue;
        if (FLOATS) ((float2*)out)[place] = y;
        else ((u32*)out)[place] = pack(y.x, y.y);
    }
}
