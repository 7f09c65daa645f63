// Matrix products over row-major weights, for any number of rows.
//
// An output's arithmetic depends on the input size alone: the inputs are cut into chunks, lane i of one vector sums
// the i-th products of a chunk's steps in order, `sums` adds the lanes, and the chunks are added in order.
// Tiles, panels and threads only choose which outputs are computed together.

constexpr int TILE_ROWS = 6;
constexpr int BLOCK_ROWS = 252;  // rows that meet a panel at a time, so that their inputs stay in cache
constexpr int PANEL = 48;        // the most weight rows in a task
constexpr int CHUNK_BYTES = 4096;  // of one packed row, so that a tile's chunk stays in L1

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
        each();
        UNROLL for (int part = 0; part < Dot<W>::PARTS; ++part) {
            // The shorter side stays in registers while the longer streams past it.
            decltype(Dot<W>::inputs(x, 0)) held[M < N ? M : N];
            if constexpr (M < N) {
                UNROLL for (int m = 0; m < M; ++m) held[m] = Dot<W>::inputs(x + m * STEP, part);
                UNROLL for (int n = 0; n < N; ++n) {
                    const auto weights = Dot<W>::weights(w[n] + at, part);
                    UNROLL for (int m = 0; m < M; ++m) sum[m * N + n] = Dot<W>::add(weights, held[m], sum[m * N + n]);
                }
            } else {
                UNROLL for (int n = 0; n < N; ++n) held[n] = Dot<W>::weights(w[n] + at, part);
                UNROLL for (int m = 0; m < M; ++m) {
                    const auto inputs = Dot<W>::inputs(x + m * STEP, part);
                    UNROLL for (int n = 0; n < N; ++n) sum[m * N + n] = Dot<W>::add(held[n], inputs, sum[m * N + n]);
                }
            }
            asm volatile("" ::: "memory");  // load the weights again: keeping them would spill a sum
        }
        x += M * STEP;
    } while ((at += STEP) < steps * STEP);
    UNROLL for (int i = 0; i < M * N; i += 4) out[i / 4] = sums(sum[i], sum[i + 1], sum[i + 2], sum[i + 3]);
}

// Fetches the next panel at an even pace while this one is computed, so that memory and arithmetic overlap.
struct Stream {
    uintptr_t next;
    Int pace;  // bytes for each 16 steps of one weight row
};

// out[M, PANEL] += a tile's products with `columns` weight rows.
template <class W, int M>
__attribute__((noinline)) void sweep(const Packed<W>* x, const W* weight, Int stride, Int columns, Int steps,
                                     float* out, Stream& stream) {
    constexpr int N = tile_columns(M), FETCHES = ceil_div(N * STEP * sizeof(W), LINE);
    const Int hop = ceil_div(stream.pace * N, 16 * FETCHES);
    for (Int column = 0; column < columns; column += N) {
        const W* w[N];
        UNROLL for (int n = 0; n < N; ++n) w[n] = weight + std::min(column + n, columns - 1) * stride;
        Four products[(M * N + 3) / 4];
        uintptr_t next = stream.next;
        dots<W, M, N>(x, w, steps, products, [&]() __attribute__((always_inline)) {
            UNROLL for (int i = 0; i < FETCHES; ++i, next += hop) __builtin_prefetch((const void*)next, 0, 2);
        });
        stream.next += stream.pace * N * steps / 16;
        UNROLL for (int i = 0; i < M * N; ++i) out[i / N * PANEL + column + i % N] += products[i / 4][i % 4];
    }
}

// out[rows, PANEL] = the packed rows' products with `columns` weight rows. `next` is the panel to come.
template <class W>
void multiply_panel(const Packed<W>* x, Int rows, const W* weight, Int inputs, Int columns, float* out,
                    const void* next) {
    const Groups tiles(rows, TILE_ROWS), chunks(inputs / STEP, CHUNK_BYTES / (STEP * sizeof(Packed<W>)));
    Stream stream{uintptr_t(next), ceil_div(16 * STEP * sizeof(W), tiles.groups)};
    std::memset(out, 0, rows * PANEL * sizeof(float));
    auto add_chunk = [&](const W* w, Int stride, Int step, Int steps) {
        for (Int tile = 0; tile < tiles.groups; ++tile)
            with_count<TILE_ROWS>(tiles.size(tile), [&](auto m) {
                const Int row = tiles.first(tile);
                const Packed<W>* chunk = x + row * round_up(inputs, STEP) + step * m * STEP;
                sweep<W, m>(chunk, w, stride, columns, steps, out + row * PANEL, stream);
            });
    };
    for (Int chunk = 0; chunk < chunks.groups; ++chunk)
        add_chunk(weight + chunks.first(chunk) * STEP, inputs, chunks.first(chunk), chunks.size(chunk));
    if (const Int left = inputs % STEP) {
        W last[PANEL][STEP] = {};
        for (Int n = 0; n < columns; ++n) std::memcpy(last[n], weight + (n + 1) * inputs - left, left * sizeof(W));
        add_chunk(last[0], STEP, inputs / STEP, 1);
    }
}

// How a product's outputs are cut into tasks: a block of rows by a panel of columns.
struct Panels {
    Groups blocks;
    Int width, count;
    Panels(const Product& p, Int threads) : blocks(p.rows, BLOCK_ROWS) {
        // Few rows want short fetch distances and small tasks; many rows want their inputs read seldom.
        const Int most = p.rows <= 2 ? 4 : p.rows <= TILE_ROWS ? 12 : p.rows <= 32 ? 24 : PANEL;
        const Int share = ceil_div(p.outputs, threads);
        width = round_up(ceil_div(share, ceil_div(share, most)), std::min<Int>(most, 12));
        count = ceil_div(p.outputs, width);
    }
    Int tasks() const { return blocks.groups * count; }
    Int column(Int task) const { return task % count * width; }
};

// Where this thread will start to read the next op's weights. Every such op begins with its Product.
INLINE const void* upcoming_weights(const Worker& worker, const void* otherwise) {
    if (!worker.upcoming || !worker.upcoming->logits.product.rows) return otherwise;
    const Product& p = worker.upcoming->logits.product;
    const Panels panels(p, worker.count);
    const Int bytes = p.inputs * (p.weight.dtype == Dtype::fp32 ? 4 : 2);
    return static_cast<const char*>(p.weight.data) + panels.column(worker.share(panels.tasks(), worker.id)) * bytes;
}

// Multiplies x, or its rows `picks`, by each of the weight's `matrices`. `finish(values, columns)` may change each
// row of the first one's panel before it is stored, and finds the second's at values + BLOCK_ROWS * PANEL.
template <class W, class Finish>
void multiply(const Product& p, const W* weight, const int32_t* picks, Int matrices, Worker& worker, Finish finish) {
    if (!p.rows) return;
    const Panels panels(p, worker.count);
    const Int padded = round_up(p.inputs, STEP);
    const bool alone = p.rows <= TILE_ROWS;  // packing one tile again is cheaper than waiting for it
    float* values = Worker::scratch(2 * BLOCK_ROWS * PANEL + (alone ? p.rows * padded : 0));
    auto* packed = static_cast<Packed<W>*>(alone ? values + 2 * BLOCK_ROWS * PANEL : p.packed);

    auto pack_tile = [&](Int block, Int tile) {
        const Groups tiles(panels.blocks.size(block), TILE_ROWS);
        if (tile >= tiles.groups) return;
        const Int first = panels.blocks.first(block) + tiles.first(tile), rows = tiles.size(tile);
        for (Int m = 0; m < rows; ++m) {
            const float* x = p.x + (picks ? picks[first + m] : first + m) * p.inputs;
            pack_row<W>(x, p.inputs, rows, packed + first * padded + m * STEP);
        }
    };
    if (alone) {
        pack_tile(0, 0);
    } else {
        const Int tiles = ceil_div(ceil_div(p.rows, panels.blocks.groups), TILE_ROWS);
        for (Int task; (task = worker.claim(panels.blocks.groups * tiles)) >= 0;) pack_tile(task / tiles, task % tiles);
        worker.barrier();
    }

    const Int own_last = worker.share(panels.tasks(), worker.id + 1) - 1;
    for (Int task; (task = worker.claim(panels.tasks())) >= 0;) {
        const Int first = panels.blocks.first(task / panels.count), rows = panels.blocks.size(task / panels.count);
        const Int column = panels.column(task), columns = std::min(panels.width, p.outputs - column);
        const void* after = weight + panels.column(task + 1) * p.inputs;
        if (task == own_last) after = upcoming_weights(worker, after);
        for (Int matrix = 0; matrix < matrices; ++matrix) {
            const W* w = weight + (matrix * p.outputs + column) * p.inputs;
            const void* next = matrix + 1 < matrices ? w + p.outputs * p.inputs : after;
            multiply_panel(packed + first * padded, rows, w, p.inputs, columns, values + matrix * BLOCK_ROWS * PANEL, next);
        }
        for (Int row = 0; row < rows; ++row) {
            finish(values + row * PANEL, columns);
            std::memcpy(p.out + (first + row) * p.outputs + column, values + row * PANEL, columns * sizeof(float));
        }
    }
}

void project(const Product& p, const int32_t* picks, Worker& worker) {
    with_type(p.weight, [&](auto* weight) { multiply(p, weight, picks, 1, worker, [](float*, Int) {}); });
}

void gated(const Gated& op, Worker& worker) {
    auto activate = [&](float* values, Int columns) {
        for (Int i = 0; i < columns; i += LANES) {
            // Both activations are gate * sigmoid(z).
            const Floats gate = load(values + i), up = load(values + BLOCK_ROWS * PANEL + i);
            const Floats z = op.gelu ? gate * fused(gate * gate, splat(0.0713548163f), splat(1.59576912f)) : gate;
            const Floats decay = exponential(choose(z < 0.f, z, -z));
            store(values + i, gate * choose(z < 0.f, decay, splat(1)) / (decay + 1.f) * up);
        }
    };
    with_type(op.product.weight, [&](auto* weight) { multiply(op.product, weight, nullptr, 2, worker, activate); });
}
