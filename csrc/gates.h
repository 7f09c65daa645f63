// The gates of a gated attention, which lie after each head's q in its projection.

void gates(const Gates& op, Worker& worker) {
    using Way = Gates::Way;
    const Int size = op.head_dim, queries = op.heads * size, width = 2 * queries + op.rest;
    for (Int row; (row = worker.claim(op.rows)) >= 0;) {
        // Copies columns of q, k or v between their places without gates and with them.
        auto copy = [&](Int plain, Int among_gates, Int count) {
            plain += row * (queries + op.rest), among_gates += row * width;
            if (op.way == Way::drop) std::copy_n(op.both + among_gates, count, op.out + plain);
            if (op.way == Way::back) std::copy_n(op.at_qkv + plain, count, op.out + among_gates);
        };
        copy(queries, 2 * queries, op.rest);
        for (Int head = 0; head < queries; head += size) {
            copy(head, 2 * head, size);
            for (Int i = 0, left; op.way != Way::drop && (left = size - i) > 0; i += LANES) {
                const Int at = row * queries + head + i, gate = row * width + 2 * head + size + i;
                const Floats x = load_some(op.x + at, left, 0), z = load_some(op.both + gate, left, 0);
                if (op.way == Way::apply) store_some(op.out + at, left, x * sigmoid(z));
                else store_some(op.out + gate, left, x * load_some(op.at_gated + at, left, 0) * sigmoid(-z));
            }
        }
    }
}
