// Puts a matrix into panels, and takes a row out again.

// A task is a panel. Its rows are all read before it is written, so bf16 can be packed where it lies.
template <class F, class W>
void pack_panels(const Pack& op, const W* source, Worker& worker) {
    const Paneled<F> weight{op.packing, static_cast<const char*>(op.out), op.rows, op.columns};
    const Int words = weight.words, padded = words * F::EACH;
    float *const spare = Worker::scratch(padded + HEIGHT * words), *const rows = spare + padded;
    for (Int panel; (panel = worker.claim(weight.panels)) >= 0;) {
        for (Int i = 0; i < HEIGHT; ++i) {
            const Int size = i < weight.height(panel) ? op.columns : 0;
            const W* row = source + (size ? weight.first_row(panel) + i : 0) * op.columns;
            if constexpr (F::EACH == 4) {
                for (Int at = 0; at < size; ++at) spare[at] = to_float(row[at]);
                std::fill(spare + size, spare + padded, 0.f);
                const Quantum quantum = quantise(spare, padded, spare, (int8_t*)(rows + i * words));
                op.packing.units[panel * HEIGHT + i] = quantum.unit / TURN;
            } else {
                std::memcpy(rows + i * words, row, words * 4);
            }
        }
        char* lines = static_cast<char*>(op.out) + panel * words * LINE;
        for (Int word = 0; word < words; word += LANES)
            for (int row = 0; row < HEIGHT; row += LANES) {
                Floats block[LANES];
                UNROLL for (int i = 0; i < LANES; ++i) block[i] = load(rows + (row + i) * words + word);
                transpose(block);
                UNROLL for (int i = 0; i < LANES; ++i)
                    store(lines + (word + i) * LINE + row * 4, (Words)block[i] ^ (F::EACH == 4 ? 0x80808080 : 0));
            }
    }
}

void pack_panels(const Pack& op, Worker& worker) {
    if (op.packing.units) with_type(op.source, [&](auto* source) { pack_panels<Bytes>(op, source, worker); });
    else pack_panels<Halves>(op, static_cast<const Bf16*>(op.source.data), worker);
}

// The values of a row of a matrix that is one part. `out` has room for whole turns.
void unpack_row(const void* data, const Packing& packing, Int row, Int columns, float* out) {
    const Int padded = round_up(columns, TURN), panel = row / HEIGHT * HEIGHT * padded;
    auto place = [&](Int i, Int each) { return panel + (i / each * HEIGHT + row % HEIGHT) * each + i % each; };
    if (!packing.units) {
        for (Int i = 0; i < padded; ++i) out[i] = to_float(static_cast<const Bf16*>(data)[place(i, 2)]);
        return;
    }
    for (Int i = 0; i < padded; ++i) out[i] = static_cast<const uint8_t*>(data)[place(i, 4)] - 128;
    rotate_blocks(out, padded, out);
    for (Int i = 0; i < padded; ++i) out[i] *= packing.units[row];
}
