// activation(x @ weight.T + bias) for many rows, with the activation hidden behind the next tile's product.
//
// One thread feeds shared memory through the copy engine. Two warpgroups take tiles by turns: while one has the
// tensor cores, the other finishes its tile and stores it.
//
// In FP8 two numbers pass for one of 16 bits, so a slab is one group of a quantized weight. Each row of either factor
// then has a scale.
//
// Defined by the caller: COLUMNS of a tile, SLOTS of the ring, ACTIVATION, GATED, FP8.

constexpr int ROWS = 128, DEPTH = SLAB, HALF = COLUMNS / 2;
constexpr int OUTPUTS = GATED ? HALF : COLUMNS;  // a gated tile is half gate, half what the gate multiplies
using InputTile = Tile<ROWS, DEPTH>;
using WeightTile = Tile<COLUMNS, DEPTH>;

struct Shared {
    char inputs[SLOTS][InputTile::BYTES], weights[SLOTS][WeightTile::BYTES];
    Ring<SLOTS> ring;

    INLINE InputTile input(u32 number) { return {shared_address(inputs) + number % SLOTS * InputTile::BYTES}; }
    INLINE WeightTile weight(u32 number) { return {shared_address(weights) + number % SLOTS * WeightTile::BYTES}; }
};

struct Ending {
    const Half* bias;
    const float *row_scales, *column_scales;
    Half* out;
};

// What turns the sums of two neighbouring columns into their products.
struct Affine {
    float2 scale, bias;

    INLINE float2 of(const float* sums, float row_scale) const {
        if (!FP8) return {sums[0] + bias.x, sums[1] + bias.y};
        return {fmaf(sums[0] * row_scale, scale.x, bias.x), fmaf(sums[1] * row_scale, scale.y, bias.y)};
    }
};

// Two outputs, packed.
INLINE u32 finish(const float* sums, float row_scale, const Affine (&affine)[2]) {
    const float2 y = affine[0].of(sums, row_scale);
    const float2 up = GATED ? affine[1].of(sums + HALF / 2, row_scale) : float2{1, 1};
    return pack(ACTIVATION(y.x) * up.x, ACTIVATION(y.y) * up.y);
}

INLINE void store(const float (&sums)[2][COLUMNS / 2], const Ending& ending, int first_row, int first_column, int rows,
                  int columns) {
    const bool odd = threadIdx.x % 2;
    auto row_of_part = [&](int part) { return first_row + part / 2 * 64 + upper_row() + part % 2 * 8; };
    float row_scales[4] = {};
#pragma unroll
    for (int part = 0; part < 4 * FP8; part++) row_scales[part] = __ldcg(ending.row_scales + min(row_of_part(part), rows - 1));
#pragma unroll
    for (int i = 0; i < OUTPUTS / 2; i += 8) {
        Affine affines[2][2] = {};
#pragma unroll
        for (int j = 0; j < 2; j++)
#pragma unroll
            for (int up = 0; up <= GATED; up++) {
                const int column = first_column + column_of(i + 4 * j), at = up * columns + column;
                affines[j][up].bias = unpack(ending.bias && column < columns ? __ldg((const u32*)(ending.bias + at)) : 0);
                if (FP8 && column < columns) affines[j][up].scale = __ldg((const float2*)(ending.column_scales + at));
            }
        // Neighbouring lanes swap pairs, so that four of them write a whole 32-byte sector.
        const int column = first_column + column_of(i) + (odd ? 6 : 0);
#pragma unroll
        for (int part = 0; part < 4; part++) {
            const int row = row_of_part(part), index = i + part % 2 * 2;
            u32 left = finish(sums[part / 2] + index, row_scales[part], affines[0]);
            u32 right = finish(sums[part / 2] + index + 4, row_scales[part], affines[1]);
            u32 swapped = __shfl_xor_sync(~0u, odd ? left : right, 1);
            if (row < rows && column < columns)
                *(uint2*)(ending.out + (u64)row * columns + column) = {odd ? swapped : left, odd ? right : swapped};
        }
    }
}

extern "C" __global__ void __launch_bounds__(3 * WARPGROUP, 1) matmul(
    const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight, const __grid_constant__ Ending ending,
    int rows, int columns, int depth) {
    extern __shared__ __align__(1024) char memory[];
    Shared& shared = *(Shared*)memory;
    if (threadIdx.x == 0) shared.ring.init(1);
    __syncthreads();
    await_inputs();

    const int group = uniform(threadIdx.x / WARPGROUP) - 1, steps = (depth + DEPTH - 1) / DEPTH;
    const int down = (rows + ROWS - 1) / ROWS, tiles = down * ((columns + OUTPUTS - 1) / OUTPUTS);
    if (group < 0) {
        keep_registers<40>();
        if (threadIdx.x >= 32 || !elected()) return;
        u32 number = 0;
        for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
            const int row = tile % down * ROWS, column = tile / down * OUTPUTS;
#pragma unroll 1
            for (int at = 0; at < depth; at += DEPTH, number++) {
                Barrier& barrier = shared.ring.reserve(number, InputTile::BYTES + WeightTile::BYTES);
                copy_box(shared.input(number).address, x, barrier, at, row);
                const u32 target = shared.weight(number).address;
                const int left = FP8 ? 0 : at, top = column + (FP8 ? at / DEPTH * columns * (1 + GATED) : 0);
                copy_box(target, weight, barrier, left, top);
                copy_box(target + WeightTile::BYTES / 2, weight, barrier, left, top + (GATED ? columns : HALF));
            }
        }
    } else {
        take_registers<232>();
        if (group == 1) give_turn(0);
        u32 number = group * steps;
        for (int tile = blockIdx.x + group * gridDim.x; tile < tiles; tile += 2 * gridDim.x, number += steps) {
            float sums[2][COLUMNS / 2];
            discard(sums[0]), discard(sums[1]);
            await_turn(group);
#pragma unroll 1
            for (int step = 0; step < steps; step++, number++) {
                shared.ring.wait(number);
                begin_products();
#pragma unroll
                for (int at = 0; at < DEPTH; at += 16)
#pragma unroll
                    for (int part = 0; part < 2; part++)
                        multiply(sums[part], shared.input(number).columns(at, 64 * part),
                                 shared.weight(number).columns(at), step > 0 || at > 0);
                commit_products();
                if (step == steps - 1) give_turn(1 - group);
                await_products<1>();
                if (step > 0) shared.ring.release(number - 1);
            }
            await_products<0>();
            pin(sums[0]), pin(sums[1]);
            shared.ring.release(number - 1);
            store(sums, ending, tile % down * ROWS, tile / down * OUTPUTS, rows, columns);
        }
    }
}
