// Matrix products over row-major weights, for any number of rows.
//
// An output's arithmetic depends on the input size alone: the inputs are cut into chunks, lane i of one vector sums
// the i-th products of a chunk's steps in order, `sums` adds the lanes, and the chunks are added in order.
// Tiles, panels and threads only choose which outputs are computed together.

constexpr int TILE_ROWS = 6;
constexpr int STREAM_ROWS = REGISTERS == 32 ? 6 : 4;  // up to here, memory is slower than the arithmetic
constexpr int BLOCK_ROWS = 8 * REGISTERS;             // rows that meet a panel at a time: their inputs stay in cache
constexpr int PANEL = 48, STRIPS = 4;                 // the most weight rows in a task, and its parts: see Panels
constexpr int CHUNK_BYTES = 4096;                     // of one packed row, so that a tile's chunk stays in L1

constexpr int tile_columns(int rows) { return REGISTERS == 32 || rows <= 2 ? 4 : rows <= 4 ? 3 : 2; }

template <class W>
using Packed = typename Dot<W>::Packed;

// `count` things in the fewest groups of at most `most`, as even as can be.
struct Groups {
    Int count, groups;
    Groups(Int count, Int most) : count(count), groups(ceil_div(count, most)) {}
    Int first(Int group) const { return count * group / groups; }
    Int size(Int group) const { return first(group + 1) - first(group); }
};

// With 16 registers, tiles of 4 rows run 6% faster than those of 6, but a further pass over the weights costs more.
INLINE Groups tiles_of(Int rows) {
    return {rows, REGISTERS == 32 || rows <= TILE_ROWS ? TILE_ROWS : rows < 16 ? 5 : 4};
}

// Writes one row of a tile, whose layout is [step, tile_rows, STEP], with zeros up to a whole step.
template <class W>
INLINE void pack_row(const float* x, Int size, Int tile_rows, Packed<W>* packed) {
    for (; size >= STEP; size -= STEP, x += STEP, packed += tile_rows * STEP) Dot<W>::pack(x, packed);
    if (!size) return;
    float last[STEP] = {};
    std::memcpy(last, x, size * sizeof(float));
    Dot<W>::pack(last, packed);
}

// The dot products of a tile's M rows with N weight rows, in row-major order.
template <class W, int M, int N, class EachStep>
INLINE void dots(const Packed<W>* x, const W* const (&w)[N], Int steps, Four (&out)[(M * N + 3) / 4], EachStep each) {
    Floats sum[round_up(M * N, 4)];
    UNROLL for (auto& one : sum) one = Floats{};
    Int at = 0;
    do {
        each(at);
        UNROLL for (int part = 0; part < Dot<W>::PARTS; ++part) {
            // The shorter side stays in registers while the longer streams past it.
            decltype(Dot<W>::inputs(x, 0)) held[M < N ? M : N];
            if constexpr (M < N) {
                UNROLL for (int m = 0; m < M; ++m) held[m] = Dot<W>::inputs(x + m * STEP, part);
                UNROLL for (int n = 0; n < N; ++n) {
                    const auto weights = Dot<W>::weights(w[n] + at, part);
                    UNROLL for (int m = 0; m < M; ++m) Dot<W>::add(sum[m * N + n], weights, held[m]);
                    if constexpr (M * N + M + 2 > REGISTERS) asm volatile("" ::: "memory");
                }
            } else {
                UNROLL for (int n = 0; n < N; ++n) held[n] = Dot<W>::weights(w[n] + at, part);
                UNROLL for (int m = 0; m < M; ++m) {
                    const auto inputs = Dot<W>::inputs(x + m * STEP, part);
                    UNROLL for (int n = 0; n < N; ++n) Dot<W>::add(sum[m * N + n], held[n], inputs);
                }
            }
            asm volatile("" ::: "memory");  // load the weights again: keeping them would spill a sum
        }
        x += M * STEP;
    } while ((at += STEP) < steps * STEP);
    UNROLL for (int i = 0; i < M * N; i += 4) out[i / 4] = sums(sum[i], sum[i + 1], sum[i + 2], sum[i + 3]);
}

// out[M, PANEL] += the only tile's products with a panel, over the whole steps. Each weight is used once, so the
// strips are read in order and fetched just ahead, which the hardware prefetcher follows: 10% faster than `sweep`.
template <class W, int M>
__attribute__((noinline)) void stream(const Packed<W>* x, const W* const* weights, Int columns, Groups chunks,
                                      float* out) {
    constexpr int N = tile_columns(M), LINES = ceil_div(STEP * sizeof(W), LINE), AHEAD = 256 * (M + 2);
    for (Int first = 0; first < columns; first += N) {
        Int column[N];
        UNROLL for (int n = 0; n < N; ++n) {
            const Int turn = first + n;  // past the last column, results go to unused places
            column[n] = turn < columns ? turn % STRIPS * (columns / STRIPS) + turn / STRIPS : turn;
        }
        for (Int chunk = 0, step = 0, end; chunk < chunks.groups; ++chunk, step = end) {
            end = chunks.first(chunk + 1);
            const W* w[N];
            UNROLL for (int n = 0; n < N; ++n) w[n] = weights[std::min(column[n], columns - 1)] + step * STEP;
            Four products[(M * N + 3) / 4];
            dots<W, M, N>(x + step * M * STEP, w, end - step, products, [&](Int at) __attribute__((always_inline)) {
                UNROLL for (int i = 0; i < N * LINES; ++i)
                    __builtin_prefetch((const char*)(w[i % N] + at) + AHEAD + i / N * LINE);
            });
            UNROLL for (int i = 0; i < M * N; ++i) out[i / N * PANEL + column[i % N]] += products[i / 4][i % 4];
        }
    }
}

// Fetches the next panel at an even pace while this one is computed, so that memory and arithmetic overlap.
//
// No kernel's loop may fetch past the end of its data. A page that was never written is in no TLB, so every fetch from
// it walks the page tables, and a tile that does that at each step runs up to four times slower.
struct Fetcher {
    uintptr_t next;  // in the first strip
    Int gap;         // bytes between strips
    Int pace;        // bytes of a strip for every 64 steps of one weight row
};

// out[M, PANEL] += a tile's products with the weight rows, over `steps` from element `at`. The tile whose inputs it
// fetches lies `to_next` elements on.
template <class W, int M>
__attribute__((noinline)) void sweep(const Packed<W>* x, Int to_next, const W* const* weights, Int columns, Int at,
                                     Int steps, float* out, Fetcher& fetcher) {
    constexpr int N = tile_columns(M), LINES = ceil_div(N * STEP * sizeof(W), STRIPS * LINE);
    const Int gap = fetcher.gap, hop = ceil_div(fetcher.pace * N, 64);
    for (Int column = 0; column < columns; column += N) {
        const W* w[N];
        UNROLL for (int n = 0; n < N; ++n) w[n] = weights[std::min(column + n, columns - 1)] + at;
        Four products[(M * N + 3) / 4];
        uintptr_t next = fetcher.next;
        // A share of the next tile's inputs, which lie outside L2 when there are many rows, and so tiles of 4.
        constexpr Int SHARE = M * STEP * sizeof(Packed<W>) * N / PANEL;
        [[maybe_unused]] uintptr_t ahead = uintptr_t(x + to_next) + column / N * steps * SHARE;
        dots<W, M, N>(x, w, steps, products, [&](Int) __attribute__((always_inline)) {
            UNROLL for (int i = 0; i < STRIPS * LINES; ++i)
                __builtin_prefetch((const void*)(next + i % STRIPS * gap + i / STRIPS * LINE), 0, 2);
            next += hop;
            if constexpr (M == 4) __builtin_prefetch((const void*)std::exchange(ahead, ahead + SHARE), 0, 2);
        });
        fetcher.next += fetcher.pace * N * steps / 64;
        UNROLL for (int m = 0; m < M; ++m) {
            float* row = out + m * PANEL + column;
            if constexpr (N == 3) {
                UNROLL for (int n = 0; n < N; ++n) row[n] += products[(m * N + n) / 4][(m * N + n) % 4];
            } else {
                using Row = std::conditional_t<N == 4, Four, Two>;
                store(row, load<Row>(row) + load<Row>((float*)products + m * N));
            }
        }
    }
}

// out[rows, PANEL] = the packed rows' products with `columns` weight rows.
template <class W>
INLINE void multiply_panel(const Packed<W>* x, Int rows, Int inputs, const W** weights, Int columns, float* out,
                           Fetcher fetcher) {
    const Groups tiles = tiles_of(rows), chunks(inputs / STEP, CHUNK_BYTES / (STEP * sizeof(Packed<W>)));
    fetcher.pace = ceil_div(64 * STEP * sizeof(W) / STRIPS, tiles.groups);
    auto add_chunk = [&](Int step, Int steps, Int at) {
        for (Int tile = 0; tile < tiles.groups; ++tile)
            with_count<TILE_ROWS>(tiles.size(tile), [&](auto m) {
                const Int row = tiles.first(tile);
                const Packed<W>* chunk = x + row * round_up(inputs, STEP) + step * m * STEP;
                const Int to_next = tile + 1 < tiles.groups ? m * round_up(inputs, STEP) : 0;
                sweep<W, m>(chunk, to_next, weights, columns, at, steps, out + row * PANEL, fetcher);
            });
    };
    std::memset(out, 0, rows * PANEL * sizeof(float));
    if (rows <= STREAM_ROWS) {
        with_count<STREAM_ROWS>(rows, [&](auto m) { stream<W, m>(x, weights, columns, chunks, out); });
    } else {
        for (Int chunk = 0; chunk < chunks.groups; ++chunk)
            add_chunk(chunks.first(chunk), chunks.size(chunk), chunks.first(chunk) * STEP);
    }
    if (const Int left = inputs % STEP) {
        W last[PANEL][STEP] = {};
        for (Int n = 0; n < columns; ++n) {
            std::memcpy(last[n], weights[n] + inputs - left, left * sizeof(W));
            weights[n] = last[n];
        }
        add_chunk(inputs / STEP, 1, 0);
    }
}

// A product's rows in blocks, each of which meets one matrix: the only one, or an expert's.
struct Rows {
    struct Block {
        Int first, size, expert;
    };
    std::vector<Block> blocks;
    Int largest = 0, repeat = 1;
    const int32_t *picks = nullptr, *order = nullptr;

    Rows(const Product& p, const int32_t* picks = nullptr) : picks(picks) { add(0, p.rows, 0); }
    Rows(const Routes& routes, Int repeat) : repeat(repeat), picks(routes.order), order(routes.order) {
        for (Int e = 0; e < routes.count; ++e) add(routes.starts[e], routes.starts[e + 1] - routes.starts[e], e);
    }
    void add(Int first, Int count, Int expert) {
        const Groups parts(count, BLOCK_ROWS);
        for (Int part = 0; part < parts.groups; ++part) {
            blocks.push_back({first + parts.first(part), parts.size(part), expert});
            largest = std::max(largest, parts.size(part));
        }
    }
    Int source(Int row) const { return picks ? picks[row] / repeat : row; }  // in x
    Int target(Int row) const { return order ? order[row] : row; }           // in out
};

// A product's tasks: a block of rows by a panel, which takes `width` weight rows from each of STRIPS equal parts of
// the weight. A thread so reads that many long streams, and one stream alone gets only 70% of the bandwidth.
struct Panels {
    Int row_bytes, length, width, count;  // a strip is `length` weight rows

    Panels(const Product& p, Int rows, Int matrices, Int threads)
        : row_bytes(p.inputs * (p.weight.dtype == Dtype::fp32 ? 4 : 2)),
          length(ceil_div(p.outputs * matrices, STRIPS)) {
        // Few rows want tasks short enough to even out the threads; many rows want their inputs read seldom.
        const Int unit = rows <= 2 ? 1 : 3, share = ceil_div(length, threads);
        const Int fitting = rows <= TILE_ROWS ? 24576 / row_bytes : PANEL;
        const Int most = std::clamp<Int>(fitting / unit * unit, unit, PANEL / STRIPS);
        width = round_up(ceil_div(share, ceil_div(share, most)), unit);
        count = ceil_div(length, width);
    }
    Int column(Int task) const { return task % count * width; }
    Fetcher fetcher(const void* weight, Int task) const {
        return {uintptr_t(weight) + column(task) * row_bytes, length * row_bytes, 0};
    }
};

// Where this thread will start to read the next op's weights. Every such op begins with its Product.
INLINE Fetcher upcoming_weights(const Worker& worker, Fetcher otherwise) {
    if (!worker.upcoming || !worker.upcoming->logits.product.rows) return otherwise;
    const Product& p = worker.upcoming->logits.product;
    const Panels panels(p, p.rows, worker.upcoming->kind == Kind::gated ? 2 : 1, worker.count);
    return panels.fetcher(p.weight.data, worker.share(ceil_div(p.rows, BLOCK_ROWS) * panels.count, worker.id));
}

// Multiplies the `rows` of x by each of the weight's `matrices`. `combine(values, count)` may change a row's
// `count` values of the first matrix before they are stored; those of the second follow them.
template <class W, class Combine>
void multiply_rows(const Product& p, const W* weight, const Rows& rows, Int matrices, Worker& worker, Combine combine) {
    const Panels panels(p, rows.largest, matrices, worker.count);
    const Int blocks = rows.blocks.size(), tasks = blocks * panels.count;
    const Int padded = round_up(p.inputs, STEP), strips = STRIPS / matrices;
    const bool alone = p.rows <= TILE_ROWS;  // packing one tile again is cheaper than waiting for it
    float* values = Worker::scratch((BLOCK_ROWS + 1) * PANEL + (alone ? p.rows * padded : 0));
    auto* packed = static_cast<Packed<W>*>(alone ? values + (BLOCK_ROWS + 1) * PANEL : p.packed);

    auto pack_tile = [&](Int block, Int tile) {
        const Groups tiles = tiles_of(rows.blocks[block].size);
        if (tile >= tiles.groups) return;
        const Int first = rows.blocks[block].first + tiles.first(tile), size = tiles.size(tile);
        for (Int m = 0; m < size; ++m)
            pack_row<W>(p.x + rows.source(first + m) * p.inputs, p.inputs, size, packed + first * padded + m * STEP);
    };
    if (alone) {
        for (Int block = 0; block < blocks; ++block) pack_tile(block, 0);
    } else {
        const Int tiles = tiles_of(rows.largest).groups;
        for (Int task; (task = worker.claim(blocks * tiles)) >= 0;) pack_tile(task / tiles, task % tiles);
        worker.barrier();
    }

    auto matrix = [&](Int task) {
        return weight + rows.blocks[task / panels.count % blocks].expert * matrices * p.outputs * p.inputs;
    };
    const Int own_last = worker.share(tasks, worker.id + 1) - 1;
    for (Int task; (task = worker.claim(tasks)) >= 0;) {
        const Int first = rows.blocks[task / panels.count].first, size = rows.blocks[task / panels.count].size;
        const Int start = panels.column(task), width = std::min(panels.width, panels.length - start);
        const W *own = matrix(task), *weights[PANEL];
        for (Int strip = 0; strip < STRIPS; ++strip)
            for (Int i = 0; i < width; ++i) {
                const Int column = std::min(strip % strips * panels.length + start + i, p.outputs - 1);
                weights[strip * width + i] = own + (strip / strips * p.outputs + column) * p.inputs;
            }
        Fetcher fetcher = panels.fetcher(matrix(task + 1), task + 1);
        if (task == own_last) fetcher = upcoming_weights(worker, fetcher);
        multiply_panel(packed + first * padded, size, p.inputs, weights, STRIPS * width, values, fetcher);
        for (Int row = 0; row < size; ++row) {
            combine(values + row * PANEL, strips * width);
            for (Int strip = 0; strip < strips; ++strip) {
                const Int column = strip * panels.length + start, count = std::min(width, p.outputs - column);
                float* out = p.out + rows.target(first + row) * p.outputs + column;
                const float* from = values + row * PANEL + strip * width;
                if (count == PANEL / STRIPS) std::memcpy(out, from, PANEL / STRIPS * sizeof(float));  // inlined
                else if (count > 0) std::memcpy(out, from, count * sizeof(float));
            }
        }
    }
}
