// A gradient's way back through a packed matrix. A few panels at a time are transposed into bf16 panels, which hold
// int8 exactly, and the forward tile multiplies those. An output adds the weight's rows in order, whatever the tile.

constexpr int BACK_WORDS = SPAN / 2;  // the rows of STRIPS panels, in pairs

// The column, of a slab of SPAN, that `turn_panel` puts at a place.
template <class F>
constexpr int slab_column(int place) {
    const int strip = place / HEIGHT, lane = place % HEIGHT;
    return strip / F::EACH * F::EACH * HEIGHT + lane * F::EACH + strip % F::EACH;
}

// Number `part` of each word, in its high half as bf16.
template <class F>
INLINE Words high_bf16(Words words, int part) {
    if constexpr (F::EACH == 2) return part ? words & 0xFFFF0000 : words << 16;
    // The byte goes under an exponent that makes it a whole number.
    return (Words)((Floats)((words >> 8 * part & 0xFF) | 0x4B000000) - (0x1p23f + 128));
}

// Turns a slab of SPAN columns of one panel into HEIGHT / 2 lines of each of `out` [STRIPS, BACK_WORDS, LINE].
template <class F>
INLINE void turn_panel(const char* lines, char* out, uintptr_t ahead) {
    UNROLL for (int word = 0; word < SPAN / F::EACH; word += LANES)
        for (int row = 0; row < HEIGHT; row += LANES) {
            Floats block[LANES];
            UNROLL for (int i = 0; i < LANES; ++i) block[i] = load(lines + (word + i) * LINE + row * 4);
            transpose(block);
            UNROLL for (int i = 0; i < LANES; i += 2) {
                if (!row) __builtin_prefetch((const void*)(ahead + (word + i) / 2 * LINE), 0, 2);
                UNROLL for (int part = 0; part < F::EACH; ++part) {
                    const Words low = high_bf16<F>((Words)block[i], part);
                    const Words high = high_bf16<F>((Words)block[i + 1], part);
                    const int line = (word / HEIGHT * F::EACH + part) * BACK_WORDS + (row + i) / 2;
                    store(out + line * LINE + word % HEIGHT * 4, low >> 16 | high);
                }
            }
        }
}

// A task is a block of rows by a range of slabs. It goes along STRIPS panels at a time, which memory serves best.
template <class F>
void back_panels(const Product& p, const Rows& all, Worker& worker) {
    if (all.blocks.empty()) return;
    constexpr Int SLAB_BYTES = SPAN / F::EACH * LINE;
    const Paneled<F> weight{p.packing, static_cast<const char*>(p.weight.data), p.inputs, p.outputs};
    const Int padded = weight.panels * HEIGHT, depth = ceil_div(weight.panels, STRIPS);
    float* const totals = Worker::scratch(SLAB_SUMS + padded);
    const PackedRows<Halves> x{p.rows, ceil_div(padded, 2 * RUN), static_cast<Halves::Input*>(p.packed)};
    x.fill(all, padded, false, worker, [&, spread = totals + SLAB_SUMS](Int row, Int expert) {
        for (Int panel = 0, first = 0; panel < weight.panels; ++panel) {
            const Int height = weight.height(panel);
            for (Int i = 0; i < HEIGHT; i += LANES) {
                const Floats some = load_some(p.x + all.source(row) * p.inputs + first + i, height - i, 0);
                store(spread + panel * HEIGHT + i, F::EACH == 4 ? some * load(weight.units(expert, panel) + i) : some);
            }
            first += height;
        }
        return spread;
    });

    const Int slabs = ceil_div(p.outputs, SPAN), most = SLAB_SUMS / SPAN / all.largest;
    const Groups ranges(slabs, ceil_div(slabs, round_up(ceil_div(slabs, most), worker.count)));
    for (Int task; (task = worker.claim(all.blocks.size() * ranges.groups)) >= 0;) {
        const Rows::Block& block = all.blocks[task / ranges.groups];
        const Groups tiles(block.size, Halves::ROWS);
        const Int start = ranges.first(task % ranges.groups), count = ranges.size(task % ranges.groups);
        const Int gap = weight.words * LINE;
        auto piece = [&](Int level, Int slab) {
            return uintptr_t(weight.lines(block.expert, 0)) + level * STRIPS * gap + (start + slab) * SLAB_BYTES;
        };
        alignas(LINE) char turned[STRIPS][BACK_WORDS * LINE];
        const char* const w[STRIPS] = {turned[0], turned[1], turned[2], turned[3]};
        std::fill_n(totals, count * block.size * SPAN, 0.f);  // [slab, row, SPAN]
        for (Int level = 0; level < depth; ++level) {
            const Int panels = std::min<Int>(weight.panels - level * STRIPS, STRIPS), word = level * BACK_WORDS;
            const auto* inputs = x.inputs + (word / RUN * p.rows + block.first) * x.LENGTH + word % RUN * 2;
            for (Int slab = 0; slab < count; ++slab) {
                // Transposing fetches one half of a later piece, and multiplying the other.
                const uintptr_t later = piece(std::min(level + (slab + 2) / count, depth - 1), (slab + 2) % count);
                for (Int i = 0; i < panels; ++i)
                    turn_panel<F>((const char*)piece(level, slab) + i * gap, turned[0] + i * HEIGHT / 2 * LINE,
                                  later + i * gap);
                add_tiles<Halves>(inputs, x.quanta, tiles, w, panels * HEIGHT / 2, totals + slab * block.size * SPAN,
                                  {later + SLAB_BYTES / 2, gap, SLAB_BYTES / 2}, word / RUN + 1 < x.runs);
            }
        }
        for (Int i = 0; i < count * block.size; ++i) {
            alignas(LINE) float ordered[SPAN];
            UNROLL for (int place = 0; place < SPAN; ++place)
                ordered[slab_column<F>(place)] = totals[i * SPAN + place] * float(p.scale);
            if (F::EACH == 4) rotate_blocks(ordered, SPAN, ordered);
            const Int column = (start + i / block.size) * SPAN, row = all.target(block.first + i % block.size);
            std::copy_n(ordered, std::min<Int>(p.outputs - column, SPAN), p.out + row * p.outputs + column);
        }
    }
}
