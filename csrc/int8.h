// Numbers on their way into int8 and back, as latentfuse_kernels/int8.py defines it. Nothing here uses a fused
// multiply-add or depends on LANES, so every instruction set gives the same bits.

constexpr int TURN = 64;  // numbers that are rotated together
typedef int8_t Narrow __attribute__((vector_size(LANES)));

template <int STRIDE = 1>
INLINE void hadamard(Floats (&block)[TURN / LANES]) {
    UNROLL for (int i = 0; i < TURN / LANES; ++i) {
        if constexpr (STRIDE < LANES) {
            Words sign;
            UNROLL for (int lane = 0; lane < LANES; ++lane) sign[lane] = lane & STRIDE ? 0x80000000 : 0;
            block[i] = swapped<STRIDE>(block[i]) + (Floats)((Words)block[i] ^ sign);
        } else if (!(i & STRIDE / LANES)) {
            const Floats low = block[i], high = block[i + STRIDE / LANES];
            block[i] = low + high, block[i + STRIDE / LANES] = low - high;
        }
    }
    if constexpr (2 * STRIDE < TURN) hadamard<2 * STRIDE>(block);
}

// Rotates `size` numbers, with zeros up to a whole turn, into `out`, which may be `x`. Returns the largest magnitude.
INLINE float rotate_blocks(const float* x, Int size, float* out) {
    Mask tops = (Mask)splat(0x1p-100f);  // compared as integers, so that NaN is the largest
    _Pragma("GCC unroll 4") for (Int at = 0; at < size; at += TURN) {
        Floats block[TURN / LANES];
        UNROLL for (int i = 0; i < TURN; i += LANES) block[i / LANES] = load_some(x + at + i, size - at - i, 0);
        hadamard(block);
        UNROLL for (int i = 0; i < TURN; i += LANES) {
            const Mask magnitude = (Mask)block[i / LANES] & 0x7FFFFFFF;
            tops = magnitude > tops ? magnitude : tops;
            store(out + at + i, block[i / LANES]);
        }
    }
    return bits<float>(folded(tops, [&](Mask a, Mask b) { return a > b ? a : b; }));
}

// What a product needs beside the integers: the value of a 1, and their sum.
struct Quantum {
    float unit;
    int32_t sum;
};

// Rotates `size` numbers and rounds them to whole turns of int8. `spare` has room for as many floats.
INLINE Quantum quantise(const float* x, Int size, float* spare, int8_t* out) {
    const float unit = rotate_blocks(x, size, spare) / 127, inverse = 1 / unit;
    Mask sums{};
    for (Int at = 0; at < round_up(size, TURN); at += LANES) {
        // Adding this much leaves the nearest integer in the low bits.
        const Narrow bytes = __builtin_convertvector((Mask)(load(spare + at) * inverse + 0x1.8p23f), Narrow);
        sums += __builtin_convertvector(bytes, Mask);
        store(out + at, bytes);
    }
    return {unit, folded(sums, [&](Mask a, Mask b) { return a + b; })};
}
