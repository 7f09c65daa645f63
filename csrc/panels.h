// Products with a matrix that is packed in panels, in bf16 or int8. See `PackedMatrix` in matrix.py.
//
// A panel is HEIGHT weight rows. Its line holds one 32-bit word of each, which is two bf16 or four int8, so every lane
// of a vector sums one output, and no lanes are left to add up. An output adds its words in order, whatever the tile.

constexpr int HEIGHT = LINE / 4, SPAN = STRIPS * HEIGHT;  // a task takes a panel from each strip
constexpr int RUN = 64;                                   // words that meet each tile in turn, and so stay in L1

constexpr int PASSES = SPAN / LANES / (REGISTERS == 32 ? 4 : 2);  // of a tile, to cover a span with its registers

// The two formats. A packed row of activations is cut into runs, and they are laid out as [run, row, RUN * EACH].
struct Halves {
    using Input = Packed<Bf16>;
    using Sum = Floats;
    static constexpr int EACH = 2, PARTS = Dot<Bf16>::PARTS, ROWS = TILE_ROWS;

    static INLINE Quantum pack(const float* x, Int size, Input* out) {
        if constexpr (PARTS == 1) pack_row<Bf16>(x, size, 1, out);
        else std::copy_n(x, size, out);
        return {};
    }
    static INLINE auto weights(const char* line, int part) { return Dot<Bf16>::weights((const Bf16*)line, part); }
    static INLINE auto inputs(const Input* x, int part) {
        if constexpr (PARTS == 1) return Words{} + load<uint32_t>(x);
        else return splat(to_float(x[part]));
    }
    template <class Vector>
    static INLINE void add(Sum& sum, Vector w, Vector x) { Dot<Bf16>::add(sum, w, x); }
    static INLINE Sum begin(const float* total, const Quantum*) { return load(total); }
    static INLINE Floats end(Sum sum, const float*, const Quantum*) { return sum; }
};

// Each run of activations has a unit of its own. Its sums are exact, and are scaled and added in order.
struct Bytes {
    using Input = int8_t;
    using Sum = Mask;
    static constexpr int EACH = 4, PARTS = 1, ROWS = REGISTERS == 32 ? TILE_ROWS : 4;

    static INLINE Quantum pack(const float* x, Int size, Input* out) {
        alignas(LINE) float spare[RUN * EACH];
        // With a constant size, a whole run stays in registers.
        constexpr Int WHOLE = RUN * EACH;
        const Quantum quantum = size == WHOLE ? quantise(x, WHOLE, spare, out) : quantise(x, size, spare, out);
        return {quantum.unit, -128 * quantum.sum};
    }
    static INLINE Words weights(const char* line, int) { return load<Words>(line); }
    static INLINE Words inputs(const Input* x, int) { return Words{} + load<uint32_t>(x); }
    static INLINE void add(Sum& sum, Words w, Words x) { add_bytes(sum, w, x); }
    static INLINE Sum begin(const float*, const Quantum* run) { return Mask{} + (BYTES_KEEP_OFFSET ? run->sum : 0); }
    static INLINE Floats end(Sum sum, const float* total, const Quantum* run) {
        return load(total) + __builtin_convertvector(sum, Floats) * run->unit;
    }
};

// totals[M, SPAN] += the products of M packed rows with `words` lines from each of `w`. It calls `each` at each word.
template <class F, int M, class Each>
INLINE void add_tile(const typename F::Input* x, const Quantum* quanta, const char* const (&w)[STRIPS], Int words,
                     float* totals, Each each) {
    constexpr int N = SPAN / LANES / PASSES;
    _Pragma("GCC unroll 1") for (int first = 0; first < SPAN; first += N * LANES) {
        const char* lines[N];
        UNROLL for (int n = 0; n < N; ++n)
            lines[n] = w[first / HEIGHT + n * LANES / HEIGHT] + (first % HEIGHT + n * LANES % HEIGHT) * 4;
        auto total = [&](int i) { return totals + i / N * SPAN + first + i % N * LANES; };
        typename F::Sum sum[M * N];
        UNROLL for (int i = 0; i < M * N; ++i) sum[i] = F::begin(total(i), quanta + i / N);
        Int word = 0;
        do {
            each();
            UNROLL for (int part = 0; part < F::PARTS; ++part) {
                decltype(F::weights(0, 0)) held[N];
                UNROLL for (int n = 0; n < N; ++n) held[n] = F::weights(lines[n] + word * LINE, part);
                UNROLL for (int m = 0; m < M; ++m) {
                    const auto inputs = F::inputs(x + (m * RUN + word) * F::EACH, part);
                    UNROLL for (int n = 0; n < N; ++n) F::add(sum[m * N + n], held[n], inputs);
                    asm volatile("" ::: "memory");  // as in `dots`
                }
            }
        } while (++word < words);
        UNROLL for (int i = 0; i < M * N; ++i) store(total(i), F::end(sum[i], total(i), quanta + i / N));
    }
}

// As `add_tile`, while it fetches `fetcher.pace` bytes of each strip a word, and the inputs of a tile that `follows`.
template <class F, int M>
__attribute__((noinline)) void add_fetching(const typename F::Input* x, const Quantum* quanta,
                                            const char* const (&w)[STRIPS], Int words, float* totals,
                                            const Fetcher& fetcher, bool follows) {
    constexpr int WORD = F::EACH * sizeof *x;
    const Int gap = fetcher.gap, hop = fetcher.pace;
    uintptr_t next = fetcher.next, inputs = uintptr_t(x + follows * M * RUN * F::EACH);
    add_tile<F, M>(x, quanta, w, words, totals, [&]() __attribute__((always_inline)) {
        UNROLL for (int i = 0; i < STRIPS; ++i) __builtin_prefetch((const void*)(next + i * gap), 0, 2);
        next += hop;
        if constexpr (M > 3) __builtin_prefetch((const void*)inputs);
        inputs += ceil_div(M * WORD, PASSES);
    });
}

// All the tiles of `rows` packed rows, which share the fetching of `fetcher.pace` bytes between them. With `more`,
// another run's inputs lie after theirs.
template <class F>
INLINE void add_tiles(const typename F::Input* x, const Quantum* quanta, const Groups& tiles,
                      const char* const (&w)[STRIPS], Int words, float* totals, Fetcher fetcher, bool more) {
    const Int most = ceil_div(tiles.count, tiles.groups), larger = tiles.count - (most - 1) * tiles.groups;
    const Int share = ceil_div(fetcher.pace, tiles.groups);
    fetcher.pace = ceil_div(share, PASSES * words);
    for (Int tile = 0, row = 0; tile < tiles.groups; ++tile, fetcher.next += share)
        with_count<F::ROWS>(most - (tile >= larger), [&](auto m) {
            add_fetching<F, m>(x + row * RUN * F::EACH, quanta + row, w, words, totals + row * SPAN, fetcher,
                               more || tile + 1 < tiles.groups);
            row += m;
        });
}

// Where a packed matrix's rows lie. `rows` and `columns` are those of one expert's, or of the only one.
template <class F>
struct Paneled {
    const Packing& packing;
    const char* data;
    Int rows, columns;
    Int words = round_up(columns, TURN) / F::EACH, each = ceil_div(packing.part, HEIGHT);
    Int panels = rows / packing.part * each;

    const char* lines(Int expert, Int panel) const { return data + (expert * panels + panel) * words * LINE; }
    const float* units(Int expert, Int panel) const { return packing.units + (expert * panels + panel) * HEIGHT; }
    Int first_row(Int panel) const { return panel / each * packing.part + panel % each * HEIGHT; }
    Int height(Int panel) const { return std::min<Int>(packing.part - panel % each * HEIGHT, HEIGHT); }
};

// The rows of a product's x in the format F, in the memory that the op has for them.
template <class F>
struct PackedRows {
    static constexpr Int LENGTH = RUN * F::EACH;
    Int rows, runs;
    typename F::Input* inputs;
    Quantum* quanta = reinterpret_cast<Quantum*>(inputs + runs * rows * LENGTH);

    // Calls `source(row, expert)` for the `size` floats of each row that is used. With `alone`, no thread helps.
    template <class Source>
    INLINE void fill(const Rows& all, Int size, bool alone, Worker& worker, Source source) const {
        const Int end = all.blocks.back().first + all.blocks.back().size;
        for (Int row = -1; alone ? ++row < end : (row = worker.claim(end)) >= 0;) {
            auto before = [&](const Rows::Block& block) { return block.first + block.size <= row; };
            const float* x = source(row, std::partition_point(all.blocks.begin(), all.blocks.end(), before)->expert);
            for (Int run = 0, at = row; run < runs; ++run, at += rows)
                quanta[at] = F::pack(x + run * LENGTH, std::min(size - run * LENGTH, LENGTH), inputs + at * LENGTH);
        }
        if (!alone) worker.barrier();
    }
};

// As `multiply_rows`.
template <class F, class Combine>
void multiply_panels(const Product& p, const Rows& rows, Int matrices, Worker& worker, Combine combine) {
    const Paneled<F> weight{p.packing, static_cast<const char*>(p.weight.data), matrices * p.outputs, p.inputs};
    const Int runs = ceil_div(weight.words, RUN), strips = STRIPS / matrices, own = weight.panels / matrices;
    const Int length = ceil_div(own, strips), tasks = rows.blocks.size() * length;
    const bool alone = p.rows <= 2;  // packing them again is cheaper than waiting for them
    float* totals = Worker::scratch(BLOCK_ROWS * SPAN + (alone ? p.rows * runs * (2 * RUN + 2) : 0));
    const PackedRows<F> x{p.rows, runs, static_cast<typename F::Input*>(alone ? totals + BLOCK_ROWS * SPAN : p.packed)};
    x.fill(rows, p.inputs, alone, worker, [&](Int row, Int) { return p.x + rows.source(row) * p.inputs; });

    for (Int task; (task = worker.claim(tasks)) >= 0;) {
        const Rows::Block& block = rows.blocks[task / length];
        const Groups tiles(block.size, F::ROWS);
        Int panel[STRIPS];  // the last strips may have ended, and then repeat the last panel
        UNROLL for (int i = 0; i < STRIPS; ++i)
            panel[i] = i / strips * own + std::min(i % strips * length + task % length, own - 1);
        const char* w[STRIPS];
        UNROLL for (int i = 0; i < STRIPS; ++i) w[i] = weight.lines(block.expert, panel[i]);
        std::fill_n(totals, block.size * SPAN, 0.f);
        // A strip's next panel follows this one in memory. One tile alone uses the lines as they come.
        const Int far = RUN * LINE + 1024, ahead = tiles.groups > 1 ? far : 2048, gap = length * weight.words * LINE;
        const uintptr_t last = uintptr_t(weight.lines(block.expert, weight.panels)) - (STRIPS - 1) * gap - far;
        for (Int run = 0, at = block.first; run < runs; ++run, at += p.rows) {
            const Int words = std::min<Int>(weight.words - run * RUN, RUN);
            const Fetcher fetcher{std::min(uintptr_t(w[0]) + ahead, last), gap, words * LINE};
            add_tiles<F>(x.inputs + at * x.LENGTH, x.quanta + at, tiles, w, words, totals, fetcher, run + 1 < runs);
            UNROLL for (auto& line : w) line += words * LINE;
        }

        Floats units[SPAN / LANES];
        Int column[STRIPS], count[STRIPS];
        for (Int i = 0; i < STRIPS; ++i) {
            if (F::EACH == 4) std::memcpy((float*)units + i * HEIGHT, weight.units(block.expert, panel[i]), LINE);
            column[i] = weight.first_row(panel[i]);
            count[i] = i * length + task % length < own ? weight.height(panel[i]) : 0;
        }
        for (Int row = 0; row < block.size; ++row) {
            float *values = totals + row * SPAN, *out = p.out + rows.target(block.first + row) * p.outputs;
            if (row + 8 < block.size)  // rows lie far apart, and are seldom in cache
                for (Int i = 0; i < strips; ++i)
                    __builtin_prefetch(p.out + rows.target(block.first + row + 8) * p.outputs + column[i], 1);
            if constexpr (F::EACH == 4)
                UNROLL for (int i = 0; i < SPAN; i += LANES) store(values + i, load(values + i) * units[i / LANES]);
            combine(values, strips * HEIGHT);
            for (Int i = 0; i < strips; ++i)
                if (count[i] == HEIGHT) std::memcpy(out + column[i], values + i * HEIGHT, LINE);  // inlined
                else std::copy_n(values + i * HEIGHT, count[i], out + column[i]);
        }
    }
}

// Calls `use` with the format of a packed matrix.
template <class Use>
INLINE void with_format(const Packing& packing, Use use) {
    if (packing.units) use(Bytes{});
    else use(Halves{});
}
