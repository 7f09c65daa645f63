// `back_project` where the instruction set multiplies 16-bit numbers in pairs, which is twice as fast. The gradient is
// rounded as a forward product's inputs are. The weight's rows are cut into segments by their count alone. An output
// adds a segment's rows two by two in order, and then the segments in order, whatever the tile.

constexpr int PAIRED_ROWS = 12;  // of a tile
constexpr int MOST_SEGMENTS = 8;  // cpu_backward.py gives scratch for this many

// Fetches the slab of the next STEP weight rows at an even pace. Two streams go along rows, which memory serves best.
struct SlabFetcher {
    uintptr_t row;
    Int stride, length, pace, at = 0;  // in bytes

    INLINE void advance() {
        UNROLL for (Int i = 0; i < 2; ++i) __builtin_prefetch((const void*)(row + i * STEP / 2 * stride + at), 0, 2);
        if ((at += pace) >= length) at = 0, row += stride;
    }
};

// One step of `rows` weight rows, filled up with zeros: for each two rows, their even columns and then their odd ones.
template <class W>
INLINE void pair_up(const W* w, Int stride, Int rows, Int columns, Words (&pairs)[STEP]) {
    if (rows < STEP || columns < STEP) {
        std::fill_n(pairs, STEP, Words{});
        for (Int i = 0; i < std::min<Int>(rows, STEP); ++i)
            std::memcpy(pairs + i, w + i * stride, std::min<Int>(columns, STEP) * sizeof(W));
        w = reinterpret_cast<const W*>(pairs), stride = STEP;
    }
    for (int i = 0; i < STEP; i += 2, w += 2 * stride) {
        const Words upper = load<Words>(w), lower = load<Words>(w + stride);
        pairs[i] = (upper & 0xFFFF) | lower << 16, pairs[i + 1] = upper >> 16 | (lower & 0xFFFF0000);
    }
}

// Adds them to the sums [G, STEP] of G rows, whose factors are x [G, STEP].
template <class W, int G>
__attribute__((noinline)) void add_pairs(const W* x, const Words* pairs, float* sums, SlabFetcher& shared) {
    SlabFetcher fetcher = shared;
    Floats sum[2 * G];
    UNROLL for (int i = 0; i < 2 * G; ++i) sum[i] = load(sums + i * LANES);
    _Pragma("GCC unroll 1") for (Int row = 0; row < STEP; row += 2) {
        fetcher.advance();
        const Words even = pairs[row], odd = pairs[row + 1];
        UNROLL for (int g = 0; g < G; ++g) {
            const Words factors = Words{} + load<uint32_t>(x + g * STEP + row);
            Dot<W>::add(sum[2 * g], even, factors);
            Dot<W>::add(sum[2 * g + 1], odd, factors);
            asm volatile("" ::: "memory");  // as in `dots`
        }
    }
    UNROLL for (int i = 0; i < 2 * G; ++i) store(sums + i * LANES, sum[i]);
    shared = fetcher;
}

// A task is a segment of the weight's rows, a block of x's rows and a slab of columns. Slabs are as wide as can be:
// two threads that each read half of every row were measured to take up to 1.6 times as long.
template <class W>
void back_project_pairs(const Product& p, const W* weight, Worker& worker) {
    const Int depth = ceil_div(p.inputs, STEP), steps = ceil_div(p.outputs, STEP), size = steps * p.rows * STEP;
    W* const packed = static_cast<W*>(p.packed);                                     // [depth, row, STEP]
    float* const partials = static_cast<float*>(p.packed) + depth * p.rows * STEP;  // [segment, step, row, STEP]
    for (Int row; (row = worker.claim(p.rows)) >= 0;)
        pack_row<W>(p.x + row * p.inputs, p.inputs, p.rows, packed + row * STEP);
    worker.barrier();

    Int segments = 1;
    while (segments < MOST_SEGMENTS && segments * 512 < p.inputs) segments *= 2;
    const Groups blocks(p.rows, BLOCK_ROWS);
    const Int cached = SLAB_SUMS / STEP / ceil_div(p.rows, blocks.groups);
    const Int shared = ceil_div(steps, worker.count / std::gcd(worker.count, segments));
    const Groups slabs(steps, std::max<Int>(std::min(cached, shared), LEAST_STEPS));
    for (Int task, each = blocks.groups * slabs.groups; (task = worker.claim(segments * each)) >= 0;) {
        const Int segment = task / each, block = task % each / slabs.groups, slab = task % slabs.groups;
        const Int first = blocks.first(block), rows = blocks.size(block), tiles = ceil_div(rows, PAIRED_ROWS);
        const Int start = slabs.first(slab) * STEP, width = slabs.size(slab) * STEP, bytes = sizeof(W);
        float* const sums = partials + segment * size + start * p.rows + first * STEP;
        for (Int at = 0; at < width; at += STEP) std::fill_n(sums + at * p.rows, rows * STEP, 0.f);
        for (Int n = depth * segment / segments * STEP; n < depth * (segment + 1) / segments * STEP; n += STEP) {
            const W *w = weight + n * p.outputs + start, *x = packed + n * p.rows + first * STEP;
            const uintptr_t next = uintptr_t(w) + std::min<Int>(STEP, p.inputs - n - STEP) * p.outputs * bytes;
            SlabFetcher fetcher{next, p.outputs * bytes, width * bytes, ceil_div(STEP * bytes, tiles)};
            for (Int at = 0, most = ceil_div(rows, tiles); at < width; at += STEP) {
                Words pairs[STEP];
                pair_up(w + at, p.outputs, p.inputs - n, p.outputs - start - at, pairs);
                for (Int row = 0; row < rows; row += most)
                    with_count<PAIRED_ROWS>(std::min(most, rows - row), [&](auto g) {
                        add_pairs<W, g>(x + row * STEP, pairs, sums + at * p.rows + row * STEP, fetcher);
                    });
            }
        }
    }
    worker.barrier();
    for (Int step; (step = worker.claim(steps)) >= 0;)
        for (Int row = 0, at = step * STEP; row < p.rows; ++row) {
            float* sum = partials + at * p.rows + row * STEP;
            for (Int segment = 1; segment < segments; ++segment)
                for (int i = 0; i < STEP; i += LANES) store(sum + i, load(sum + i) + load(sum + segment * size + i));
            store_in_order<W>(sum, std::min<Int>(STEP, p.outputs - at), p.scale, p.out + row * p.outputs + at);
        }
}

template <class W>
void carry_back(const Product& p, const W* weight, Worker& worker) {
    if constexpr (sizeof(Packed<W>) < sizeof(float))
        if (p.rows && !p.packing.part) return back_project_pairs(p, weight, worker);
    back_project(p, Rows(p), worker);
}
