// Vectors of float32 as wide as the machine's, and the 16-bit types that they are loaded from and stored to.
// Everything that depends on the instruction set is in this file.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(__AVX512F__)
enum { LANES = 16, REGISTERS = 32 };
#elif defined(__AVX2__)
enum { LANES = 8, REGISTERS = 16 };
#elif defined(__aarch64__)
enum { LANES = 4, REGISTERS = 32 };
#else
enum { LANES = 4, REGISTERS = 16 };
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8")

// Keeps the compiler from loading ahead and from reordering sums of whole numbers, for which it would run out of registers.
#if defined(__x86_64__)
#define IN_REGISTER(x) __asm__ volatile("" : "+v"(x) : : "memory")
#else
#define IN_REGISTER(x)
#endif

typedef int64_t i64;
typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));
typedef int16_t shorts __attribute__((vector_size(4 * LANES)));
typedef int8_t bytes __attribute__((vector_size(4 * LANES)));

enum { FLOAT32, BFLOAT16, FLOAT16 };
typedef struct {
    char *start;  // null for an argument that was left out
    i64 type;
} Array;

INLINE Array floats(const void *start) { return (Array){(char *)start, FLOAT32}; }
INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 pieces(i64 whole, i64 piece) { return (whole + piece - 1) / piece; }
INLINE i64 size_of(i64 type) { return type == FLOAT32 ? 4 : 2; }
INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec where(ints mask, vec yes, vec no) { return (vec)((mask & (ints)yes) | (~mask & (ints)no)); }

// `b`, unless `a` is larger.
INLINE vec larger(vec a, vec b) {
#if defined(__AVX512F__)
    return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
    return _mm256_max_ps(a, b);
#else
    return where(a > b, a, b);
#endif
}

// Bit `lane` is set where `mask` holds.
INLINE uint32_t lane_bits(ints mask) {
#if defined(__AVX512F__)
    return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#elif defined(__AVX2__)
    return _mm256_movemask_ps((__m256)mask);
#else
    return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8);
#endif
}

INLINE words lane_numbers(void) {
    static const uint32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    words first;
    memcpy(&first, numbers, sizeof first);
    return first;
}

INLINE float sum_of_lanes(vec x) {
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += x[lane];
    return sum;
}

// a * b + c. Spelled out, since a compiler left to itself fuses in one loop and not in the next, and bits would differ.
INLINE vec mad(vec a, vec b, vec c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
    return (vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
    return a * b + c;
#endif
}

// Multiplies unsigned bytes by signed ones, and adds neighbouring products. No sum may leave 16 bits.
INLINE shorts byte_products(bytes a, bytes b) {
#if defined(__AVX512BW__)
    return (shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__) && !defined(__AVX512F__)
    return (shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
#else
    shorts low = (((shorts)b & 255) ^ 128) - 128;
    return ((shorts)a & 255) * low + ((shorts)a >> 8 & 255) * ((shorts)b >> 8);
#endif
}

INLINE ints sums_of_pairs(shorts x) {
#if defined(__AVX512BW__)
    return (ints)_mm512_madd_epi16((__m512i)x, _mm512_set1_epi16(1));
#elif defined(__AVX2__) && !defined(__AVX512F__)
    return (ints)_mm256_madd_epi16((__m256i)x, _mm256_set1_epi16(1));
#else
    return ((ints)((words)x << 16) >> 16) + ((ints)x >> 16);
#endif
}

// Adds to each lane the products of its four unsigned bytes of `a` and signed ones of `b`.
#if defined(__AVX512VNNI__)
#define BYTE_DOT(sums, a, b) (ints) _mm512_dpbusd_epi32((__m512i)(sums), (__m512i)(a), (__m512i)(b))
#elif defined(__AVXVNNI__) && !defined(__AVX512F__)
#define BYTE_DOT(sums, a, b) (ints) _mm256_dpbusd_avx_epi32((__m256i)(sums), (__m256i)(a), (__m256i)(b))
#endif

// `x`, negated where `sign` is negative. Where that is zero, the result is `x` or zero.
INLINE bytes with_sign(bytes x, bytes sign) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    return (bytes)_mm256_sign_epi8((__m256i)x, (__m256i)sign);
#else
    return (x ^ (sign < 0)) - (sign < 0);
#endif
}

INLINE vec from_float16(halves x) {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps((__m256i)x);
#elif defined(__AVX2__)
    return _mm256_cvtph_ps((__m128i)x);
#elif defined(__aarch64__)
    return (vec)vcvt_f32_f16((float16x4_t)x);
#else
    words bits = __builtin_convertvector(x, words);
    vec size = (vec)((bits & 0x7fff) << 13) * 0x1p112f;
    return (vec)((words)size | ((words)(size >= 65536.f) & 0x7f800000) | (bits & 0x8000) << 16);
#endif
}

INLINE halves to_float16(vec x) {
#if defined(__AVX512F__)
    return (halves)_mm512_cvtps_ph(x, 0);
#elif defined(__AVX2__)
    return (halves)_mm256_cvtps_ph(x, 0);
#elif defined(__aarch64__)
    return (halves)vcvt_f16_f32((float32x4_t)x);
#else
    words bits = (words)x & 0x7fffffff;
    vec size = (vec)bits, normal = (vec)((bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13);
    vec finite = where(size < 0x1p-14f, (vec)((words)(size + 0.5f) & 0x7ff), normal);
    vec rounded = where(size < 65520.f, finite, (vec)(0x7c00 | ((words)(x != x) & 0x200)));
    return __builtin_convertvector((words)rounded | ((words)x >> 16 & 0x8000), halves);
#endif
}

INLINE halves to_bfloat16(vec x) {
    words bits = (words)x, rounded = (bits + 0x7fff + (bits >> 16 & 1)) | (words)(x != x);
    return __builtin_convertvector(rounded >> 16, halves);
}

// Up to `count` numbers from `index` on. Lanes beyond them are zero.
INLINE vec load(Array array, i64 index, i64 count) {
    vec wide = {0};
    halves narrow = {0};
    if (array.type == FLOAT32) {
        if (count >= LANES) memcpy(&wide, array.start + 4 * index, sizeof wide);
        else memcpy(&wide, array.start + 4 * index, 4 * count);
        return wide;
    }
    if (count >= LANES) memcpy(&narrow, array.start + 2 * index, sizeof narrow);
    else memcpy(&narrow, array.start + 2 * index, 2 * count);
    return array.type == FLOAT16 ? from_float16(narrow) : (vec)(__builtin_convertvector(narrow, words) << 16);
}

INLINE void store(Array array, i64 index, i64 count, vec x) {
    if (array.type == FLOAT32) {
        if (count >= LANES) memcpy(array.start + 4 * index, &x, sizeof x);
        else memcpy(array.start + 4 * index, &x, 4 * count);
        return;
    }
    halves narrow = array.type == FLOAT16 ? to_float16(x) : to_bfloat16(x);
    if (count >= LANES) memcpy(array.start + 2 * index, &narrow, sizeof narrow);
    else memcpy(array.start + 2 * index, &narrow, 2 * count);
}

// e^x up to x = 88, to about one unit of rounding. It is exactly 1 at 0, and 0 below -87.
INLINE vec exponential(vec x) {
    const float ROUNDER = 0x1.8p23f;  // adding this leaves the nearest whole number in the lowest bits
    vec bounded = larger(splat(-87), x);
    vec shifted = mad(bounded, splat(1.44269504f), splat(ROUNDER)), twos = shifted - ROUNDER;
    vec rest = mad(twos, splat(2.12194440e-4f), mad(twos, splat(-0.693359375f), bounded));
    const float taylor[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    vec series = splat(1 / 5040.f);
    UNROLLED for (int term = 0; term < 7; term++) series = mad(series, rest, splat(taylor[term]));
    return where(x < -87.f, splat(0), series * (vec)(((words)shifted + 127) << 23));
}
