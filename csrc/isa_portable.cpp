// The SIMD layer in the compiler's generic vectors, which become SSE2 or NEON.
#include "team.h"
#ifdef __aarch64__
#include <arm_neon.h>
#endif

namespace {

constexpr int LANES = 4, REGISTERS = 16;
constexpr bool BYTES_KEEP_OFFSET = false;
#include "simd.h"

INLINE Floats fused(Floats a, Floats b, Floats c) {
#ifdef __aarch64__
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

INLINE void accumulate(Floats& sum, Floats a, Floats b) { sum = fused(a, b, sum); }

INLINE void add_bytes(Mask& sum, Words w, Words x) {
    typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
    w ^= 0x80808080;
    const Shorts pairs = ((Shorts)(w << 8) >> 8) * ((Shorts)(x << 8) >> 8) + ((Shorts)w >> 8) * ((Shorts)x >> 8);
    sum += ((Mask)((Words)pairs << 16) >> 16) + ((Mask)pairs >> 16);
}

INLINE bool any(Mask mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

INLINE Floats widen(const Fp16* p) { return Floats{to_float(p[0]), to_float(p[1]), to_float(p[2]), to_float(p[3])}; }

INLINE Four sums(Floats a, Floats b, Floats c, Floats d) {
    auto lane = [&](int i) { return Four{a[i], b[i], c[i], d[i]}; };
    return (lane(0) + lane(2)) + (lane(1) + lane(3));
}

#include "kernels.h"

}  // namespace

void run_portable(const Op& op, Worker& worker) { run(op, worker); }
