// Hopper's asynchronous instructions, which have no C++ form outside the toolkit's headers.
// The compiler's caller defines DTYPE as "bf16" or "f16".

using u32 = unsigned;
using u64 = unsigned long long;
using Half = unsigned short;  // a number of DTYPE
#define INLINE __device__ __forceinline__

constexpr bool BFLOAT16 = DTYPE[0] == 'b';
constexpr int WARPGROUP = 128;  // threads, which issue a product together

struct alignas(64) TensorMap {
    char opaque[128];
};

INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Shows the compiler that all lanes agree, so that it keeps the value once for the warp.
INLINE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

// True for one lane of the warp.
INLINE bool elected() {
    u32 chosen;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
    return chosen;
}

INLINE u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn." DTYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

INLINE float2 unpack(u32 pair) {
    float2 both;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32." DTYPE " %0, low; cvt.f32." DTYPE " %1, high; }"
        : "=f"(both.x), "=f"(both.y) : "r"(pair));
    return both;
}

INLINE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Must come before a kernel touches anything that an earlier kernel writes or reads. It also lets the next kernel
// start: after the wait, or with RUN_AHEAD before it.
template <bool RUN_AHEAD = false> INLINE void await_inputs() {
    if (RUN_AHEAD) asm volatile("griddepcontrol.launch_dependents;");
    asm volatile("griddepcontrol.wait;" ::: "memory");
    if (!RUN_AHEAD) asm volatile("griddepcontrol.launch_dependents;");
}

template <int COUNT> INLINE void keep_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> INLINE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Two warpgroups meet at a numbered barrier, but only one of them waits. Number 0 is __syncthreads'.
INLINE void await_turn(int group) { asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory"); }
INLINE void give_turn(int group) { asm volatile("bar.arrive %0, 256;" ::"r"(1 + group) : "memory"); }

// A barrier in shared memory. A phase ends when all have arrived and the bytes that they announced have too.
struct Barrier {
    u64 state;

    INLINE void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
    }
    INLINE void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }
    INLINE void arrive_and_expect(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                     : "memory");
    }
    INLINE void wait(u32 phase) {
        asm volatile(
            "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }" ::
                "r"(shared_address(this)), "r"(phase & 1)
            : "memory");
    }
};

// Hands the slots of a circular buffer from the copy engine to the warpgroups that read them, and back.
// Both sides number what passes through it from 0.
template <int SLOTS> struct Ring {
    Barrier filled[SLOTS], emptied[SLOTS];

    INLINE void init(int readers) {
        for (int slot = 0; slot < SLOTS; slot++) filled[slot].init(1), emptied[slot].init(readers);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    // Waits for the slot to be free. Returns the barrier that the copies into it must report to.
    INLINE Barrier& reserve(u32 number, int bytes) {
        emptied[number % SLOTS].wait(number / SLOTS + 1);
        filled[number % SLOTS].arrive_and_expect(bytes);
        return filled[number % SLOTS];
    }
    INLINE void wait(u32 number) { filled[number % SLOTS].wait(number / SLOTS); }
    INLINE void release(u32 number) {
        if (threadIdx.x % WARPGROUP == 0) emptied[number % SLOTS].arrive();
    }
};

// Starts the copy of a box to shared memory. Whatever lies outside the tensor arrives as zeros.
INLINE void copy_box(u32 target, const TensorMap& map, Barrier& barrier, int x, int y, int z, int w) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6}], [%2];" ::
            "r"(target), "l"(&map), "r"(shared_address(&barrier)), "r"(x), "r"(y), "r"(z), "r"(w)
        : "memory");
}

INLINE void copy_box(u32 target, const TensorMap& map, Barrier& barrier, int x, int y) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
                 ::"r"(target), "l"(&map), "r"(shared_address(&barrier)), "r"(x), "r"(y) : "memory");
}

// A matrix in shared memory, as the copy engine leaves it: slabs of SLAB columns, each with its rows swizzled.
constexpr int SLAB = 64;
template <int ROWS, int COLUMNS> struct Tile {
    static constexpr int ROW_BYTES = 2 * SLAB, SLAB_BYTES = ROWS * ROW_BYTES;
    static constexpr int SLABS = (COLUMNS + SLAB - 1) / SLAB, BYTES = SLABS * SLAB_BYTES;
    u32 address;

    // For a product that sums over columns: 16 of them, from this row on.
    INLINE u64 columns(int column, int row = 0) const {
        return describe(column / SLAB * SLAB_BYTES + column % SLAB * 2 + row * ROW_BYTES);
    }
    // For a product that sums over rows: 16 of them.
    INLINE u64 rows(int row) const { return describe(row * ROW_BYTES); }

    // Reads 16 columns of the warpgroup's 64 rows, as a product takes them from registers.
    INLINE void load(u32* target, int column, int first_row) const {
        int row = first_row + threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 16;
        u32 at = column / SLAB * SLAB_BYTES + row * ROW_BYTES + column % SLAB * 2 + threadIdx.x % 32 / 16 * 16;
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(target[0]), "=r"(target[1]), "=r"(target[2]), "=r"(target[3])
                     : "r"(address + (at ^ at / 128 % (ROW_BYTES / 16) * 16)) : "memory");
    }

  private:
    INLINE u64 describe(int offset) const {  // in units of 16 bytes
        constexpr u64 SWIZZLE = 1, EIGHT_ROWS = 8 * ROW_BYTES / 16;
        return SWIZZLE << 62 | EIGHT_ROWS << 32 | ((SLAB_BYTES / 16 << 16) + address % (1 << 18) / 16 + offset / 16);
    }
};

// Of a product's 64 rows a thread holds parts of two, 8 apart: in every 8 columns, two of the upper row and then two
// of the lower.
INLINE int upper_row() { return threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 32 / 4; }
INLINE int row_of(int index) { return index / 2 % 2; }
INLINE int column_of(int index) { return index / 4 * 8 + int(threadIdx.x % 4) * 2 + index % 2; }

INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Keeps the compiler from moving work on these registers across this point.
template <int COUNT> INLINE void pin(float (&registers)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(registers[i])::"memory");
}

// Tells the compiler that what these registers hold is no longer needed.
template <int COUNT> INLINE void discard(float (&registers)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) asm volatile("" : "=f"(registers[i]));
}

// Waits for all but the LATER commits that came last.
template <int LATER> INLINE void await_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LATER) : "memory"); }
