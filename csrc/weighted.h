// Weighted sums of rows: of attention's values, and of a weight matrix, which is the gradient of a product with it.
// An output adds its terms one by one in the rows' order, whatever the tile.

// sum[g] += weight(g) * C steps of a row, in `part_of`'s order. As in `dots`, the shorter side stays in registers.
template <class W, int G, int C, class Weight>
INLINE void add_weighted(Floats (&sum)[G][2 * C], const W* row, Weight weight) {
    constexpr bool FEW = G <= 2 * C;
    constexpr int HELD = FEW ? G : 2 * C;
    auto value = [&](int i) { return part_of(row + i / 2 * STEP, i % 2); };
    Floats held[HELD];
    UNROLL for (int i = 0; i < HELD; ++i) held[i] = FEW ? splat(weight(i)) : value(i);
    UNROLL for (int j = 0; j < G * 2 * C / HELD; ++j) {
        const Floats passing = FEW ? value(j) : splat(weight(j));
        UNROLL for (int i = 0; i < HELD; ++i) accumulate(FEW ? sum[i][j] : sum[j][i], held[i], passing);
        asm volatile("" ::: "memory");
    }
}

// Writes `size` such sums in the row's own order, scaled.
template <class W>
INLINE void store_in_order(const float* sums, Int size, float scale, float* out) {
    for (Int at = 0; at < size; at += STEP) {
        float ordered[STEP];
        for (int lane = 0; lane < LANES; ++lane)
            UNROLL for (int part = 0; part < 2; ++part)
                ordered[element<W>(part, lane)] = sums[at + part * LANES + lane] * scale;
        if (at + STEP <= size) std::memcpy(out + at, ordered, sizeof ordered);
        else std::memcpy(out + at, ordered, (size - at) * sizeof(float));
    }
}

constexpr int SLAB_STEPS = 48;  // the most steps of a weight row in a task

// Adds one step of `count` weight rows, `stride` apart, to G rows' sums. Fetches `count` steps from `ahead` meanwhile.
template <class W, int G>
__attribute__((noinline)) void add_step(const float* x, Int inputs, const W* w, Int stride, Int count, uintptr_t ahead,
                                        float* sums) {
    Floats sum[G][2];
    UNROLL for (int i = 0; i < 2 * G; ++i) sum[i / 2][i % 2] = load(sums + i * LANES);
    for (Int n = 0; n < count; ++n) {
        __builtin_prefetch((const void*)(ahead + n * STEP * sizeof(W)), 0, 2);
        add_weighted<W, G, 1>(sum, w + n * stride, [&](int g) { return x[g * inputs + n]; });
    }
    UNROLL for (int i = 0; i < 2 * G; ++i) store(sums + i * LANES, sum[i / 2][i % 2]);
}

// A task is a block of rows by a slab of columns. It takes as many weight rows at a time as the slab has steps, so
// that each step can fetch one of the next rows, in the order of memory.
template <class W>
void back_project(const Product& p, const W* weight, Worker& worker) {
    const Int all_steps = ceil_div(p.outputs, STEP), parts = round_up(ceil_div(all_steps, SLAB_STEPS), worker.count);
    const Groups slabs(all_steps, std::max<Int>(ceil_div(all_steps, parts), 8)), blocks(p.rows, BLOCK_ROWS);
    float* sums = Worker::scratch(BLOCK_ROWS * SLAB_STEPS * STEP);
    for (Int task; (task = worker.claim(blocks.groups * slabs.groups)) >= 0;) {
        const Int first = blocks.first(task / slabs.groups), start = slabs.first(task % slabs.groups) * STEP;
        const Int steps = slabs.size(task % slabs.groups), rows = blocks.size(task / slabs.groups);
        const Groups tiles(rows, TILE_ROWS);
        std::fill_n(sums, rows * steps * STEP, 0.f);  // [step, row, STEP]
        for (Int n = 0; n < p.inputs; n += steps)
            for (Int step = 0, count = std::min(steps, p.inputs - n); step < steps; ++step) {
                const W* w = weight + n * p.outputs + start + step * STEP;
                Int stride = p.outputs;
                W last[SLAB_STEPS][STEP];
                if (const Int left = p.outputs - start - step * STEP; left < STEP) {
                    std::memset(last, 0, sizeof last);
                    for (Int i = 0; i < count; ++i) std::copy_n(w + i * stride, left, last[i]);
                    w = last[0], stride = STEP;
                }
                const uintptr_t ahead = uintptr_t(weight) + ((n + steps + step) * p.outputs + start) * sizeof(W);
                for (Int tile = 0, row = 0, end; tile < tiles.groups; ++tile, row = end)
                    with_count<TILE_ROWS>((end = tiles.first(tile + 1)) - row, [&](auto g) {
                        const float* x = p.x + (first + row) * p.inputs + n;
                        add_step<W, g>(x, p.inputs, w, stride, count, ahead, sums + (step * rows + row) * STEP);
                    });
            }
        for (Int row = 0; row < rows; ++row)
            for (Int step = 0, at = start; step < steps; ++step, at += STEP)
                store_in_order<W>(sums + (step * rows + row) * STEP, std::min<Int>(STEP, p.outputs - at), 1,
                                  p.out + (first + row) * p.outputs + at);
    }
}
