// The SIMD layer for AVX2 with FMA and F16C.
#ifdef __x86_64__
#include <immintrin.h>

#include "team.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

namespace {

constexpr int LANES = 8, REGISTERS = 16;
constexpr bool BYTES_KEEP_OFFSET = false;
#include "simd.h"

INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

INLINE void accumulate(Floats& sum, Floats a, Floats b) { ADD_WITH("vfmadd231ps", sum, a, b); }

// Two products are added in 16 bits, which hold them only if both factors are below 128. So w takes the sign of x.
INLINE void add_bytes(Mask& sum, Words w, Words x) {
    const __m256i with_sign = _mm256_sign_epi8((__m256i)(w ^ 0x80808080), (__m256i)x);
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)x), with_sign);
    asm volatile("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))));
}

INLINE bool any(Mask mask) { return _mm256_movemask_ps((__m256)mask); }

INLINE Floats widen(const Fp16* p) { return _mm256_cvtph_ps(load<__m128i>(p)); }

INLINE Four sums(Floats a, Floats b, Floats c, Floats d) {
    const Floats ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
    const Floats cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
    const Floats all = _mm256_shuffle_ps(ab, cd, 0x4E) + _mm256_blend_ps(ab, cd, 0xCC);
    return _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
}

INLINE void transpose(Floats (&rows)[LANES]) {
    Floats pairs[LANES], quads[LANES];
    UNROLL for (int i = 0; i < LANES; i += 2)
        pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]), pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
    UNROLL for (int i = 0; i < LANES; i += 2) {
        const Floats a = pairs[i / 4 * 4 + i / 2 % 2], b = pairs[i / 4 * 4 + i / 2 % 2 + 2];
        quads[i] = _mm256_shuffle_ps(a, b, 0x44), quads[i + 1] = _mm256_shuffle_ps(a, b, 0xEE);
    }
    UNROLL for (int i = 0; i < 4; ++i) {
        rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
        rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
}

#include "kernels.h"

}  // namespace

#ifdef __clang__
#pragma clang attribute pop
#endif

void run_avx2(const Op& op, Worker& worker) { run(op, worker); }
#endif
