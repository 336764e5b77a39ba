// Flash attention over packed sequences, non-causal, with the roles of FlashAttention-3 (Shah et al., 2024).
//
// One warp feeds shared memory through the copy engine. Each of GROUPS warpgroups owns 64 queries. They take turns at
// the tensor cores, so that one's softmax runs beside another's products. In its turn a group scores one tile of keys
// and mixes the values of the tile before. A row's bits depend on KEYS and on its own sequence alone.
//
// Defined by the caller: SIZE of a head, GROUPS (the registers allow two), KEYS in a tile, SLOTS of the ring, and the products `score` and `mix`.

constexpr int QUERIES = 64 * GROUPS, DEPTH = (SIZE + 15) / 16 * 16;
using QueryTile = Tile<QUERIES, DEPTH>;
using KeyTile = Tile<KEYS, DEPTH>;  // or values

struct Shared {
    char tiles[SLOTS][KeyTile::BYTES];  // keys and values by turns
    char query_tile[QueryTile::BYTES];
    Ring<SLOTS> ring;
    Ring<1> query_ring;

    INLINE KeyTile tile(u32 number) { return {shared_address(tiles) + number % SLOTS * KeyTile::BYTES}; }
    INLINE QueryTile queries() { return {shared_address(query_tile)}; }
};

// QUERIES rows of one head of one sequence. Tiles are counted from the sequence's end, so the ragged one comes first
// and begins at a negative row.
struct Task {
    int start, length, head, first_query;

    INLINE int first_key() const { return length - (length + KEYS - 1) / KEYS * KEYS; }
};

// Deals the tasks to the blocks in turn. Lengths are read here, so that a CUDA graph can replay with others.
template <typename Work> INLINE void for_each_task(const int* starts, int sequences, int heads, Work work) {
    const int rows = uniform(starts[sequences]);
    for (int sequence = 0, start = 0, index = blockIdx.x, stops = 0; start < rows; sequence++) {
        if (sequence % 32 == 0) stops = starts[min(sequence + 1 + int(threadIdx.x % 32), sequences)];
        const int length = __shfl_sync(~0u, stops, sequence % 32) - start, per_head = (length + QUERIES - 1) / QUERIES;
        for (; index < per_head * heads; index += gridDim.x)
            work(Task{start, length, index / per_head, length - (index % per_head + 1) * QUERIES});
        index -= per_head * heads, start += length;
    }
}

// A map's axes are column, head, row within the box, and first row. Rows before the sequence's start thus lie outside
// the tensor and arrive as zeros: a neighbour's values, which may be NaN, are never read.
template <typename T, int COUNT>
INLINE void fetch(T tile, Ring<COUNT>& ring, u32 number, const TensorMap& map, Task task, int row) {
    if (!elected()) return;
    Barrier& barrier = ring.reserve(number, T::BYTES);
#pragma unroll
    for (int slab = 0; slab < T::SLABS; slab++)
        copy_box(tile.address + slab * T::SLAB_BYTES, map, barrier, slab * SLAB, task.head, min(row, 0),
                 task.start + max(row, 0));
}

// The online softmax of one warpgroup's queries.
//
// Finding each tile's peak would take a third of the time. Any reference near it does as well, so the last one is kept
// until a tile's weights grow too large for float16. Only then is the peak raised, and the tile weighed again.
struct Rows {
    u32 query[DEPTH / 4], weights[KEYS / 4];
    float scores[KEYS / 2], mixed[SIZE / 2];
    float peak[2], mass[2];  // the mass is this thread's share

    INLINE void start_scoring(KeyTile keys) {
        discard(scores);
        begin_products();
#pragma unroll
        for (int at = 0; at < DEPTH; at += 16) score(scores, query + at / 4, keys.columns(at), at > 0);
    }

    INLINE void start_mixing(KeyTile values) {
        begin_products();
#pragma unroll
        for (int at = 0; at < KEYS; at += 16) mix(mixed, weights + at / 4, values.rows(at));
        commit_products();
    }

    INLINE void restart(int padding) {
        const float never = __int_as_float(0xff800000);  // minus infinity
        peak[0] = peak[1] = never, mass[0] = mass[1] = 0;
#pragma unroll
        for (int i = 0; i < SIZE / 2; i++) mixed[i] = 0;
#pragma unroll
        for (int i = 0; i < KEYS / 2; i++)
            if (column_of(i) - column_of(0) < padding - column_of(0)) scores[i] = never;
    }

    INLINE void raise_peaks(float scale) {
        float top[4] = {scores[0], scores[1], scores[2], scores[3]}, decay[2];
#pragma unroll
        for (int i = 4; i < KEYS / 2; i++) top[i % 4] = fmaxf(top[i % 4], scores[i]);
#pragma unroll
        for (int row = 0; row < 2; row++) {
            float raised = fmaxf(top[2 * row], top[2 * row + 1]);
            raised = fmaxf(raised, __shfl_xor_sync(~0u, raised, 1));
            raised = fmaxf(peak[row], fmaxf(raised, __shfl_xor_sync(~0u, raised, 2)) * scale);
            decay[row] = fast_exp2(peak[row] - raised);
            peak[row] = raised, mass[row] *= decay[row];
        }
#pragma unroll
        for (int i = 0; i < SIZE / 2; i++) mixed[i] *= decay[row_of(i)];
    }

    // Returns this thread's sums of its two rows' weights.
    INLINE float2 exponentiate(float scale) {
        float sums[2];
#pragma unroll
        for (int i = 0; i < KEYS / 2; i += 2) {
            const int row = row_of(i);
            float low = fast_exp2(fmaf(scores[i], scale, -peak[row]));
            float high = fast_exp2(fmaf(scores[i + 1], scale, -peak[row]));
            sums[row] = i < 4 ? low + high : sums[row] + (low + high);
            weights[i / 2] = pack(low, high);
        }
        return {sums[0], sums[1]};
    }

    INLINE void weigh(float scale, bool first) {
        float2 sums;
        if (!first) sums = exponentiate(scale);
        if (first || !__all_sync(~0u, sums.x + sums.y <= 32768)) raise_peaks(scale), sums = exponentiate(scale);
        mass[0] += sums.x, mass[1] += sums.y;
    }

    INLINE void store(unsigned short* out, int heads, Task task, int group) {
#pragma unroll
        for (int row = 0; row < 2; row++) {
            float total = mass[row] + __shfl_xor_sync(~0u, mass[row], 1);
            float share = __fdividef(1, total + __shfl_xor_sync(~0u, total, 2));
            const int token = task.first_query + 64 * group + upper_row() + 8 * row;
            if (token < 0) continue;
            unsigned short* target = out + ((u64)(task.start + token) * heads + task.head) * SIZE;
#pragma unroll
            for (int i = 2 * row; i < SIZE / 2; i += 4)
                *(u32*)(target + column_of(i)) = pack(mixed[i] * share, mixed[i + 1] * share);
        }
    }
};

extern "C" __global__ void __launch_bounds__((GROUPS + 1) * WARPGROUP, 1) packed_attention(
    const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v,
    unsigned short* out, const int* starts, int sequences, int heads, float scale) {
    extern __shared__ __align__(1024) char memory[];
    Shared& shared = *(Shared*)memory;
    if (threadIdx.x == 0) shared.ring.init(GROUPS), shared.query_ring.init(GROUPS);
    __syncthreads();
    await_inputs();

    const int group = uniform(threadIdx.x / WARPGROUP) - 1;
    u32 tasks = 0, number = 0;  // of the next tile of keys in the ring
    if (group < 0) {
        keep_registers<32>();
        if (uniform(threadIdx.x / 32) > 0) return;
        for_each_task(starts, sequences, heads, [&](Task task) {
            fetch(shared.queries(), shared.query_ring, tasks++, q, task, task.first_query);
#pragma unroll 1
            for (int row = task.first_key(); row < task.length; row += KEYS, number += 2) {
                fetch(shared.tile(number), shared.ring, number, k, task, row);
                fetch(shared.tile(number + 1), shared.ring, number + 1, v, task, row);
            }
        });
    } else {
        take_registers<232>();
        const int next_group = (group + 1) % GROUPS;
        if (next_group == 0) give_turn(0);
        Rows rows = {};
        Task last = {0, 0, 0, -QUERIES};  // has no rows to store, so the first turn may mix whatever is there
        for_each_task(starts, sequences, heads, [&](Task task) {
            shared.query_ring.wait(tasks);
#pragma unroll
            for (int at = 0; at < DEPTH; at += 16) shared.queries().load(rows.query + at / 4, at, 64 * group);
#pragma unroll 1
            for (int row = task.first_key(); row < task.length; row += KEYS, number += 2) {
                shared.ring.wait(number);
                await_turn(group);
                rows.start_scoring(shared.tile(number));
                if (number) shared.ring.wait(number - 1);
                rows.start_mixing(shared.tile(number - 1));
                give_turn(next_group);
                await_products<0>();
                pin(rows.scores), pin(rows.mixed);
                shared.ring.release(number);
                if (number) shared.ring.release(number - 1);
                if (row <= 0) {
                    shared.query_ring.release(tasks++);
                    rows.store(out, heads, last, group);
                    rows.restart(-row);
                    last = task;
                }
                rows.weigh(scale, row <= 0);
            }
        });
        if (!number) return;
        shared.ring.wait(number - 1);
        rows.start_mixing(shared.tile(number - 1));
        await_products<0>();
        pin(rows.mixed);
        rows.store(out, heads, last, group);
    }
}
