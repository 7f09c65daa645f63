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

constexpr int SLAB_SUMS = 65536;  // the most floats of a task's sums, which then stay in L2
constexpr int DEPTH = 24;         // the most weight rows that are added between loading a sum and storing it
constexpr int LEAST_STEPS = 8;    // of a slab, however many threads there are
static_assert(BLOCK_ROWS * LEAST_STEPS * STEP <= SLAB_SUMS);

// Adds `count` weight rows, `stride` apart, to the sums [step, G, STEP] of G rows, whose factors are x [count, G].
// Each step fetches from `ahead` bytes past the rows' starts, which then moves on by `pace`.
template <class W, int G>
__attribute__((noinline)) void add_rows(const float* x, const W* w, Int stride, Int count, Int steps, Int ahead,
                                        Int pace, float* sums) {
    for (; steps; --steps, w += STEP, sums += G * STEP, ahead += pace - STEP * sizeof(W)) {
        Floats sum[G][2];
        UNROLL for (int i = 0; i < 2 * G; ++i) sum[i / 2][i % 2] = load(sums + i * LANES);
        const float* factors = x;
        Int at = 0;
        do {  // neither unrolled nor tested first: either makes GCC spill the sums
            __builtin_prefetch((const void*)(uintptr_t(w + at) + ahead), 0, 2);
            add_weighted<W, G, 1>(sum, w + at, [&](int g) { return factors[g]; });
            at += stride;
        } while ((factors += G) < x + count * G);
        UNROLL for (int i = 0; i < 2 * G; ++i) store(sums + i * LANES, sum[i / 2][i % 2]);
    }
}

// A task is a block of rows by a slab of columns. Each tile sweeps the slab of a few weight rows at a time, and
// fetches its share of the next few.
template <class W>
void back_project(const Product& p, const W* weight, const Rows& all, Worker& worker) {
    if (all.blocks.empty() || !p.outputs) return;
    const Int most_steps = SLAB_SUMS / STEP / all.largest;
    const Int all_steps = ceil_div(p.outputs, STEP), parts = round_up(ceil_div(all_steps, most_steps), worker.count);
    const Groups slabs(all_steps, std::max<Int>(ceil_div(all_steps, parts), LEAST_STEPS));
    // Rows that lie a multiple of 4 KiB apart, as most models' do, compete for the 8 lines of one set in L1.
    const Int row_bytes = p.outputs * sizeof(W), depth = std::min<Int>(8 * 4096 / std::gcd(row_bytes, 4096), DEPTH);
    float* sums = Worker::scratch(SLAB_SUMS);
    for (Int task; (task = worker.claim(all.blocks.size() * slabs.groups)) >= 0;) {
        const Rows::Block& block = all.blocks[task / slabs.groups];
        const Int start = slabs.first(task % slabs.groups) * STEP, steps = slabs.size(task % slabs.groups);
        const Int rows = block.size;
        const Int whole = std::min(steps, (p.outputs - start) / STEP);
        const Groups tiles(rows, TILE_ROWS);
        const Int pace = ceil_div(STEP * sizeof(W), tiles.groups);
        const float* sources[BLOCK_ROWS];
        for (Int row = 0; row < rows; ++row) sources[row] = p.x + all.source(block.first + row) * p.inputs;
        std::fill_n(sums, rows * steps * STEP, 0.f);  // [tile, step, row of the tile, STEP]
        for (Int n = 0; n < p.inputs; n += depth) {
            const Int count = std::min(depth, p.inputs - n), ahead = std::min(depth, p.inputs - n - count) * row_bytes;
            const W* w = weight + (block.expert * p.inputs + n) * p.outputs + start;
            W last[DEPTH][STEP];
            if (whole < steps) {
                std::memset(last, 0, sizeof last);
                for (Int i = 0; i < count; ++i)
                    std::copy_n(w + i * p.outputs + whole * STEP, p.outputs % STEP, last[i]);
            }
            for (Int tile = 0, row = 0, end; tile < tiles.groups; ++tile, row = end)
                with_count<TILE_ROWS>((end = tiles.first(tile + 1)) - row, [&](auto g) {
                    float x[DEPTH * g], *own = sums + row * steps * STEP;
                    for (Int i = 0; i < count; ++i)
                        for (int m = 0; m < g; ++m) x[i * g + m] = sources[row + m][n + i];
                    add_rows<W, g>(x, w, p.outputs, count, whole, ahead + tile * whole * pace, pace, own);
                    if (whole < steps) add_rows<W, g>(x, last[0], STEP, count, 1, 0, 0, own + whole * g * STEP);
                });
        }
        const float* sum = sums;
        for (Int tile = 0; tile < tiles.groups; ++tile)
            for (Int at = start; at < start + steps * STEP; at += STEP)
                for (Int row = tiles.first(tile), end = tiles.first(tile + 1); row < end; ++row, sum += STEP)
                    store_in_order<W>(sum, std::min<Int>(STEP, p.outputs - at), p.scale,
                                      p.out + all.target(block.first + row) * p.outputs + at);
    }
}
