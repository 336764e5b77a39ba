// A quantized matrix times a single row, fused with its neighbours. torch/quantized.py explains the layout.
//
// A block takes eight pairs of the matrix's rows. The two of a pair end up in one lane, so they are those that meet
// afterwards: a gate and what it multiplies, or the columns of a head that turn together. SPLITS warps share the
// groups of those rows. Each keeps AHEAD groups in registers, and loads the first before the kernel ahead has ended.
//
// Defined by the caller, besides those two:
//   LEVELS, GROUP_SIZE          the kind of number, and how many have one scale
//   HEIGHT, DEPTH               of the matrix
//   PAIRS, SPAN, OUTPUTS        the pairs to compute, the distance between a pair's rows, and the results' count
//   CHOICES                     of experts, or 0 for a dense matrix
//   NORMED, UNIT_OFFSET         whether x passes an RMSNorm first, and whether that multiplies by 1 + gain
//   ENDING, ACTIVATION, GATED   what becomes of the sums
//   QUERY_HEADS, KV_HEADS       for ROTATE

enum { INT4, INT8, FP8 };
enum { STORE, STORE_FLOATS, ROTATE, ADD };

struct Operands {
    const char* levels;
    const u32* scales;
    const void* x;  // float32 if NORMED
    const Half *gains, *bias;
    void* out;
    const float *cos_sin, *column_scales, *shares;
    const int *slot, *experts;
    Half *keys, *values;
    float eps;
};

constexpr int THREADS = 32 * SPLITS, GROUPS = DEPTH / GROUP_SIZE;
constexpr bool INTO_EXPERTS = CHOICES && GATED, OUT_OF_EXPERTS = CHOICES && !GATED;
constexpr int TERMS = OUT_OF_EXPERTS ? CHOICES * GROUPS : GROUPS;  // the chosen experts side by side are one product
constexpr int GROUP_BYTES = LEVELS == INT4 ? GROUP_SIZE / 2 : GROUP_SIZE;
constexpr int WORDS = GROUP_BYTES / 16;  // of a row's group, in each of four lanes
constexpr int RUN = WORDS < 4 ? WORDS : 4;  // words in one load

template <int COUNT> struct alignas(COUNT < 4 ? 4 * COUNT : 16) Words {
    u32 at[COUNT];
};

// Volatile, so that it stays ahead of the wait. Weights are read once, so they pass the first-level cache by.
template <int COUNT> INLINE void load_once(u32* to, const void* from) {
    if constexpr (COUNT == 4)
        asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "l"(from));
    else if constexpr (COUNT == 2)
        asm volatile("ld.global.nc.L1::no_allocate.v2.u32 {%0, %1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "l"(from));
    else
        asm volatile("ld.global.nc.L1::no_allocate.u32 %0, [%1];" : "=r"(to[0]) : "l"(from));
}

// In 128.0 (float16: 1024.0) the last bit is worth 1, so or-ing a small number in converts it.
INLINE u32 converted(u32 bits, u32 mask) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(BFLOAT16 ? 0x43004300 : 0x64006400));
    return bits;
}

INLINE u32 difference(u32 left, u32 right) {
    asm("sub." DTYPE "x2 %0, %0, %1;" : "+r"(left) : "r"(right));
    return left;
}

// A lane's share of one group of one row.
struct Group {
    u32 words[WORDS], scale_word;

    INLINE void load(const Operands& operands, u32 place) {
        const char* first = operands.levels + u64(place) * GROUP_BYTES + threadIdx.x % 4 * RUN * 4;
#pragma unroll
        for (int i = 0; i < WORDS; i += RUN) load_once<RUN>(words + i, first + 16 * i);
        load_once<1>(&scale_word, operands.scales + place);
    }
    INLINE float scale() const { return __uint_as_float(LEVELS == INT4 ? scale_word & ~15 : scale_word); }

    // Two neighbours of a word, less the zero point. A word has four such parts in 4 bits, and else two.
    INLINE u32 centered(int word, int part) const {
        if (LEVELS == INT4)
            return difference(converted(words[word] >> 4 * part, 0x000f000f),
                              converted(__byte_perm(scale_word, 0, 0), 0x000f000f));
        u32 wide;  // two bytes, with their signs extended
        asm("prmt.b32 %0, %1, 0, %2;" : "=r"(wide) : "r"(words[word]), "r"(part ? 0xb3a2 : 0x9180));
        if (LEVELS == INT8) return difference(converted(wide, 0x007f007f), converted(wide, 0x00800080));
        wide = BFLOAT16 ? wide << 4 & 0x87f087f0 : wide << 7 & 0xbf80bf80;  // now only the exponent's bias is wrong
        asm("mul." DTYPE "x2 %0, %0, %1;" : "+r"(wide) : "r"(BFLOAT16 ? 0x7b807b80 : 0x5c005c00));
        return wide;
    }
};

// The sums of one group of a pair, before their scales. The order of the columns is free, if both factors keep to it.
INLINE float2 multiply(const Group& low, const Group& high, const u32* x) {
    float sums[4] = {};
    auto add = [&](int word, int part, u32 first, u32 second) {
        asm("mma.sync.aligned.m16n8k16.row.col.f32." DTYPE "." DTYPE ".f32"
            " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
            : "r"(low.centered(word, part)), "r"(high.centered(word, part)), "r"(low.centered(word, part + 1)),
              "r"(high.centered(word, part + 1)), "r"(first), "r"(second));
    };
    const int lane = threadIdx.x % 4;
    if constexpr (LEVELS == INT4) {
#pragma unroll
        for (int part = 0; part < 4; part += 2) {
            const auto* quarters = (const Words<WORDS>*)x + 4 * part + lane;
            const Words<WORDS> first = quarters[0], second = quarters[4];
#pragma unroll
            for (int word = 0; word < WORDS; word++) add(word, part, first.at[word], second.at[word]);
        }
    } else {
#pragma unroll
        for (int run = 0; run < WORDS / RUN; run++) {
            const Words<2 * RUN> values = ((const Words<2 * RUN>*)x)[4 * run + lane];
#pragma unroll
            for (int word = 0; word < RUN; word++) add(run * RUN + word, 0, values.at[2 * word], values.at[2 * word + 1]);
        }
    }
    return {sums[0], sums[2]};
}

// Brings x to shared memory, 16 bytes a thread at a time.
struct Input {
    static constexpr int PIECES = TERMS * GROUP_SIZE / (NORMED ? 4 : 8), TURNS = (PIECES + THREADS - 1) / THREADS;
    u32 gains[TURNS][2];

    static INLINE int piece(int turn) { return min(turn * THREADS + int(threadIdx.x), PIECES - 1); }
    static INLINE bool is_own(int turn) { return turn * THREADS + threadIdx.x < PIECES; }

    INLINE Input(const Operands& operands) {
#pragma unroll
        for (int turn = 0; turn < TURNS * NORMED; turn++) load_once<2>(gains[turn], operands.gains + 4 * piece(turn));
    }

    INLINE void stage(const Operands& operands, u32* x) const {
        float4 values[TURNS];
#pragma unroll
        for (int turn = 0; turn < TURNS; turn++) values[turn] = __ldcg((const float4*)operands.x + piece(turn));
        const float factor = NORMED ? rsqrtf(sum_of_squares(values) / DEPTH + operands.eps) : 1;
#pragma unroll
        for (int turn = 0; turn < TURNS; turn++) {
            const float4 v = values[turn];
            if (!is_own(turn)) break;
            if (NORMED)
                ((uint2*)x)[piece(turn)] = {normed(v.x, v.y, factor, gains[turn][0]), normed(v.z, v.w, factor, gains[turn][1])};
            else
                ((float4*)x)[piece(turn)] = v;
        }
        __syncthreads();
    }

    static INLINE u32 normed(float low, float high, float factor, u32 gains) {
        const float2 gain = unpack(gains);
        return pack(low * factor * (gain.x + UNIT_OFFSET), high * factor * (gain.y + UNIT_OFFSET));
    }

    static INLINE float sum_of_squares(const float4 (&values)[TURNS]) {
        __shared__ float of_warp[THREADS / 32];
        float sum = 0;
#pragma unroll
        for (int turn = 0; turn < TURNS; turn++) {
            const float4 v = values[turn];
            if (is_own(turn)) sum = fmaf(v.x, v.x, fmaf(v.y, v.y, fmaf(v.z, v.z, fmaf(v.w, v.w, sum))));
        }
#pragma unroll
        for (int apart = 16; apart; apart /= 2) sum += __shfl_xor_sync(~0u, sum, apart);
        if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = sum;
        __syncthreads();
        sum = 0;
#pragma unroll
        for (float part : of_warp) sum += part;
        return sum;
    }
};

// `rows` are the pair's. `factors` are its cosine and sine, its columns' scales, or its expert's share.
INLINE void finish(const Operands& operands, int pair, int2 rows, float2 y, float2 factors, int slot) {
    auto store = [&](int at, float value, float factor) {
        if (at >= OUTPUTS) return;
        if (ENDING == ADD) atomicAdd((float*)operands.out + at, value * factor);  // one writer; this only saves a read
        else if (ENDING == STORE_FLOATS) ((float*)operands.out)[at] = value;
        else ((Half*)operands.out)[at] = pack(value, 0);
    };
    if (GATED) return store(pair, ACTIVATION(y.x) * y.y * factors.x, 1);
    if (ENDING == ROTATE) {
        constexpr int FIRST_KEY = QUERY_HEADS * 2 * SPAN, KEYS = KV_HEADS * 2 * SPAN;
        if (rows.x < FIRST_KEY + KEYS) y = {y.x * factors.x - y.y * factors.y, y.y * factors.x + y.x * factors.y};
        if (rows.x >= FIRST_KEY && slot >= 0) {
            Half* cached = rows.x < FIRST_KEY + KEYS ? operands.keys : operands.values - KEYS;
            cached += u64(slot) * KEYS + rows.x - FIRST_KEY;
            cached[0] = pack(y.x, 0), cached[SPAN] = pack(y.y, 0);
        }
    }
    store(rows.x, ACTIVATION(y.x), factors.x);
    store(rows.y, ACTIVATION(y.y), factors.y);
}

extern "C" __global__ void __launch_bounds__(THREADS) quantized_matvec(const __grid_constant__ Operands operands) {
    extern __shared__ __align__(16) u32 x[];
    __shared__ float2 partial_sums[SPLITS][8];
    const int split = uniform(threadIdx.x / 32), in_tile = threadIdx.x % 32 / 4, pair = blockIdx.x * 8 + in_tile;
    const Input input(operands);

    int index = min(pair, PAIRS - 1);
    float2 factors = {1, 1};
    if (INTO_EXPERTS) {
        constexpr int HIDDEN = PAIRS / (CHOICES ? CHOICES : 1);
        await_inputs();  // not running ahead, so that the routes are final when the next kernel starts
        factors.x = __ldcg(operands.shares + index / HIDDEN);
        index = __ldcg(operands.experts + index / HIDDEN) * HIDDEN + index % HIDDEN;
    }
    const int first_row = index / SPAN * 2 * SPAN + index % SPAN, last_row = (GATED ? HEIGHT : OUTPUTS) - 1;
    const int low = min(first_row, last_row), high = min(first_row + SPAN, last_row);

    Group lows[AHEAD], highs[AHEAD];
    auto load = [&](int at, int term) {
        if (term >= TERMS) return;
        u32 place = term * HEIGHT;
        if (OUT_OF_EXPERTS) place = term % GROUPS * HEIGHT + __ldcg(operands.experts + term / GROUPS) * OUTPUTS;
        lows[at].load(operands, place + low), highs[at].load(operands, place + high);
    };
#pragma unroll
    for (int at = 0; at < AHEAD; at++) load(at, split + at * SPLITS);
    u32 biases[2] = {};
    if (operands.bias) biases[0] = operands.bias[low], biases[1] = operands.bias[high];
    if (ENDING == ADD && operands.column_scales) factors = {operands.column_scales[low], operands.column_scales[high]};

    if (!INTO_EXPERTS) await_inputs<true>();
    int slot = -1;
    if (ENDING == ROTATE) {
        factors = {__ldcg(operands.cos_sin + index % SPAN), __ldcg(operands.cos_sin + SPAN + index % SPAN)};
        slot = __ldcg(operands.slot);
    }
    input.stage(operands, x);

    float2 y = {};
#pragma unroll 1
    for (int first = split; first < TERMS; first += AHEAD * SPLITS) {
#pragma unroll
        for (int at = 0; at < AHEAD; at++) {
            const int term = first + at * SPLITS;
            if (term >= TERMS) break;
            const float2 sums = multiply(lows[at], highs[at], x + term * (GROUP_SIZE / 2));
            y = {fmaf(sums.x, lows[at].scale(), y.x), fmaf(sums.y, highs[at].scale(), y.y)};
            if (AHEAD * SPLITS < TERMS) load(at, term + AHEAD * SPLITS);
        }
    }

    if (SPLITS > 1) {
        if (threadIdx.x % 4 == 0) partial_sums[split][in_tile] = y;
        __syncthreads();
    }
    if (split || threadIdx.x % 4 || pair >= PAIRS) return;
#pragma unroll
    for (int other = 1; other < SPLITS; other++)
        y = {y.x + partial_sums[other][in_tile].x, y.y + partial_sums[other][in_tile].y};
    y = {y.x + unpack(biases[0]).x, y.y + unpack(biases[1]).x};
    finish(operands, pair, {first_row, first_row + SPAN}, y, factors, slot);
}
