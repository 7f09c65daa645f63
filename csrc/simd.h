// The SIMD layer: vectors of LANES floats, number formats, and the maths over them.
// Each isa_*.cpp includes it inside its own anonymous namespace, and defines the primitives declared here.

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

// Adds to `sum` with one x86 instruction, since compilers otherwise load an operand once for each use, or move the sums
// about and spill them. It works on a copy: GCC may keep a whole array in memory if an element is an asm's operand.
#define ADD_WITH(instruction, sum, a, b)                                       \
    do {                                                                       \
        auto held = sum;                                                       \
        asm volatile(instruction " %2, %1, %0" : "+v"(held) : "v"(a), "v"(b)); \
        sum = held;                                                            \
    } while (false)

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef int32_t Mask __attribute__((vector_size(4 * LANES)));
typedef float Two __attribute__((vector_size(8)));
typedef float Four __attribute__((vector_size(16)));
enum class Bf16 : uint16_t {};
enum class Fp16 : uint16_t {};

constexpr int STEP = 2 * LANES;  // the elements in a vector of 16-bit numbers
constexpr int LINE = 64;

INLINE Floats fused(Floats a, Floats b, Floats c);  // a * b + c
INLINE void accumulate(Floats& sum, Floats a, Floats b);  // the same for a tile, with every operand in a register
// Adds each word's four products of w - 128 and x, for unsigned bytes w and signed bytes x. With BYTES_KEEP_OFFSET,
// the 128 is not taken off, and the caller makes up for that.
INLINE void add_bytes(Mask& sum, Words w, Words x);
INLINE bool any(Mask mask);
INLINE Floats widen(const Fp16* p);
INLINE Four sums(Floats a, Floats b, Floats c, Floats d);  // each one's lanes, added in the same order

template <class T = Floats>
INLINE T load(const void* p) {
    T value;
    __builtin_memcpy(&value, p, sizeof value);
    return value;
}

template <class T>
INLINE void store(void* p, T value) {
    __builtin_memcpy(p, &value, sizeof value);
}

template <class To, class From>
INLINE To bits(From value) {
    return load<To>(&value);
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Floats choose(Mask mask, Floats yes, Floats no) { return mask ? yes : no; }
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
INLINE float total(Floats v) { return sums(v, v, v, v)[0]; }

template <int STRIDE, class Vector>
INLINE Vector swapped(Vector v) {
    Vector partners;
    UNROLL for (int lane = 0; lane < LANES; ++lane) partners[lane] = v[lane ^ STRIDE];
    return partners;
}

// One number from all the lanes, which `join` takes two by two.
template <int STRIDE = LANES / 2, class Vector, class Join>
INLINE auto folded(Vector v, Join join) {
    if constexpr (STRIDE) return folded<STRIDE / 2>(join(swapped<STRIDE>(v), v), join);
    else return +v[0];
}

INLINE float largest(Floats v) { return folded(v, [&](Floats a, Floats b) { return larger(a, b); }); }

// A template, so that an instruction set can overload it.
template <class Vector>
INLINE void transpose(Vector (&rows)[LANES]) {
    Vector columns[LANES] = {};
    UNROLL for (int i = 0; i < LANES; ++i) UNROLL for (int j = 0; j < LANES; ++j) columns[i][j] = rows[j][i];
    std::copy_n(columns, LANES, rows);
}

// The next vector of an array with `left` elements to go, filled up with `padding`.
INLINE Floats load_some(const float* p, Int left, float padding) {
    if (__builtin_expect(left >= LANES, 1)) return load(p);
    float lanes[LANES];
    for (int i = 0; i < LANES; ++i) lanes[i] = i < left ? p[i] : padding;
    return load(lanes);
}

// e^x to 2e-7 for x up to 88. It is 0 below -87, and NaN stays NaN.
INLINE Floats exponential(Floats x) {
    const Floats magic = splat(0x1.8p23f + 127), shifted = fused(x, splat(1.44269504f), magic), n = shifted - magic;
    const Floats r = fused(n, splat(2.12194440e-4f), fused(n, splat(-0.693359375f), x));
    Floats series = fused(r, splat(0.00828929059f), splat(0.0418978221f));
    series = fused(r, fused(r, series, splat(0.166676521f)), splat(0.499991506f));
    series = fused(r, fused(r, series, splat(0.999999701f)), splat(1));
    return choose(x < -87.f, Floats{}, series * (Floats)((Words)shifted << 23));
}

INLINE float to_float(float value) { return value; }
INLINE float to_float(Bf16 value) { return bits<float>(uint32_t(value) << 16); }

INLINE float to_float(Fp16 value) {
    const uint32_t size = uint32_t(value) & 0x7FFF, sign = (uint32_t(value) & 0x8000) << 16;
    const uint32_t normal = (size << 13) + (size >= 0x7C00 ? 0x70000000 : 0x38000000);
    return bits<float>(sign | (size < 0x400 ? bits<uint32_t>(int(size) * 0x1p-24f) : normal));
}

// To nearest, ties to even.
template <class W>
INLINE W rounded(float value) {
    const uint32_t word = bits<uint32_t>(value), size = word & 0x7FFFFFFF;
    if constexpr (std::is_same_v<W, Bf16>) {
        return W(size > 0x7F800000 ? 0x7FC0 : (word + 0x7FFF + (word >> 16 & 1)) >> 16);
    } else if constexpr (std::is_same_v<W, Fp16>) {
        const uint32_t small = bits<uint32_t>(bits<float>(size) + 0.5f) - 0x3F000000;
        const uint32_t normal = (size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13;
        const uint32_t beyond = size > 0x7F800000 ? 0x7E00 : 0x7C00;
        return W((word >> 16 & 0x8000) | (size >= 0x47800000 ? beyond : size < 0x38800000 ? small : normal));
    } else {
        return value;
    }
}

// Calls `use` with the tensor's data as a pointer to its own element type.
template <class Use>
INLINE void with_type(Typed tensor, Use use) {
    if (tensor.dtype == Dtype::bf16) return use(static_cast<Bf16*>(tensor.data));
    if (tensor.dtype == Dtype::fp16) return use(static_cast<Fp16*>(tensor.data));
    use(static_cast<float*>(tensor.data));
}

// Calls `use` with `count`, from 1 to MOST, as a compile-time constant.
template <int MOST, class Use>
INLINE void with_count(Int count, Use use) {
    if constexpr (MOST > 1)
        if (count < MOST) return with_count<MOST - 1>(count, use);
    use(std::integral_constant<int, MOST>{});
}

// Not a constant, so that it is loaded when needed: the widest tiles have no register to keep it in.
__attribute__((used)) Words high_halves = Words{} + 0xFFFF0000;

// Part 0 or 1 of a step's elements, as floats. bf16 splits into even and odd elements, which takes no shuffle.
INLINE Floats part_of(const float* p, int part) { return load(p + part * LANES); }
INLINE Floats part_of(const Fp16* p, int part) { return widen(p + part * LANES); }
INLINE Floats part_of(const Bf16* p, int part) {
    return (Floats)(part ? load<Words>(p) & high_halves : load<Words>(p) << 16);
}

// The element of a step that `part_of` puts in a lane.
template <class W>
constexpr int element(int part, int lane) {
    return std::is_same_v<W, Bf16> ? 2 * lane + part : part * LANES + lane;
}

// One step of a dot product of weights W with activations, which `pack` lays out to match them.
template <class W>
struct Dot {
    using Packed = float;
    static constexpr int PARTS = 2;
    static INLINE Floats weights(const W* w, int part) { return part_of(w, part); }
    static INLINE Floats inputs(const float* x, int part) { return part_of(x, part); }
    static INLINE void add(Floats& sum, Floats w, Floats x) { accumulate(sum, w, x); }
    static INLINE void pack(const float* __restrict x, float* __restrict packed) {
        for (int lane = 0; lane < LANES; ++lane)
            UNROLL for (int part = 0; part < 2; ++part) packed[part * LANES + lane] = x[element<W>(part, lane)];
    }
};
