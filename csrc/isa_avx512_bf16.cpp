// The SIMD layer for AVX-512 with its bf16 and int8 dot products (Zen 4 and later, Sapphire Rapids and later).
#ifdef __x86_64__
#ifndef __clang__  // GCC 12 warns about its own _mm512_undefined_ps
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

#include "team.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512bf16,avx512vnni,avx512bw,avx512dq,avx512vl,fma"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512bf16,avx512vnni,avx512bw,avx512dq,avx512vl,fma")
#endif

namespace {

constexpr int LANES = 16, REGISTERS = 32;
constexpr bool BYTES_KEEP_OFFSET = true;
#include "simd.h"

INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

INLINE void accumulate(Floats& sum, Floats a, Floats b) { ADD_WITH("vfmadd231ps", sum, a, b); }

INLINE void add_bytes(Mask& sum, Words w, Words x) { ADD_WITH("vpdpbusd", sum, w, x); }

INLINE bool any(Mask mask) { return _mm512_movepi32_mask((__m512i)mask); }

INLINE Floats widen(const Fp16* p) { return _mm512_cvtph_ps(load<__m256i>(p)); }

INLINE Four sums(Floats a, Floats b, Floats c, Floats d) {
    const Floats ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
    const Floats cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
    const Floats all = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xEE);
    const __m256 half = _mm512_castps512_ps256(all) + _mm512_extractf32x8_ps(all, 1);
    return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
}

INLINE void transpose(Floats (&rows)[LANES]) {
    Floats other[LANES];
    UNROLL for (int i = 0; i < LANES; i += 2)
        other[i] = _mm512_unpacklo_ps(rows[i], rows[i + 1]), other[i + 1] = _mm512_unpackhi_ps(rows[i], rows[i + 1]);
    UNROLL for (int i = 0; i < LANES; i += 2) {
        const Floats a = other[i / 4 * 4 + i / 2 % 2], b = other[i / 4 * 4 + i / 2 % 2 + 2];
        rows[i] = _mm512_shuffle_ps(a, b, 0x44), rows[i + 1] = _mm512_shuffle_ps(a, b, 0xEE);
    }
    UNROLL for (int i = 0; i < 8; ++i) {
        const int at = i / 4 * 8 + i % 4;
        other[at] = _mm512_shuffle_f32x4(rows[at], rows[at + 4], 0x88);
        other[at + 4] = _mm512_shuffle_f32x4(rows[at], rows[at + 4], 0xDD);
    }
    UNROLL for (int i = 0; i < 8; ++i) {
        rows[i] = _mm512_shuffle_f32x4(other[i], other[i + 8], 0x88);
        rows[i + 8] = _mm512_shuffle_f32x4(other[i], other[i + 8], 0xDD);
    }
}

// vdpbf16ps takes a whole step at once, with the activations rounded to bf16 and the weights as they lie.
template <>
struct Dot<Bf16> {
    using Packed = Bf16;
    static constexpr int PARTS = 1;
    static INLINE Words weights(const Bf16* w, int) { return load<Words>(w); }
    static INLINE Words inputs(const Bf16* x, int) { return load<Words>(x); }
    static INLINE void add(Floats& sum, Words w, Words x) { ADD_WITH("vdpbf16ps", sum, w, x); }
    static INLINE void pack(const float* x, Bf16* packed) {
        store(packed, _mm512_cvtne2ps_pbh(load(x + LANES), load(x)));
    }
};

#include "kernels.h"

}  // namespace

#ifdef __clang__
#pragma clang attribute pop
#endif

void run_avx512_bf16(const Op& op, Worker& worker) { run(op, worker); }
#endif
