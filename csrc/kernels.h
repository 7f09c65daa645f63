// Every kernel, built once for each instruction set. All of a team's threads run an op together.
// Each file builds on those before it.
#include "matmul.h"
#include "weighted.h"
#include "int8.h"
#include "panels.h"
#include "back_panels.h"
#include "packing.h"
#include "products.h"
#include "key_block.h"
#include "key_panels.h"
#include "attention.h"
#include "rows.h"
#include "experts.h"
#include "sampling.h"
#include "backward.h"
#include "delta.h"
#include "back_delta.h"
#include "gates.h"

void run(const Op& op, Worker& worker) {
    switch (op.kind) {
        case Kind::embed: return with_type(op.embed.table, [&](auto* table) { embed(op.embed, table, worker); });
        case Kind::norm: return normalise(op.norm, worker);
        case Kind::rotate: return with_type(op.rotate.cache.kv, [&](auto* kv) { rotate_rows(op.rotate, kv, worker); });
        case Kind::attention:
            return with_type(op.attention.cache.kv, [&](auto* kv) { attention(op.attention, kv, worker); });
        case Kind::gated: return gated(op.gated.product, op.gated.gelu, Rows(op.gated.product), worker);
        case Kind::add_norm: return add_norm(op.add_norm, worker);
        case Kind::logits: return project(op.logits.product, Rows(op.logits.product, op.logits.picks), worker);
        case Kind::tap: return tap(op.tap, worker);
        case Kind::add_branch: return add_branch(op.add_branch, worker);
        case Kind::route: return route(op.route, worker);
        case Kind::routed: return routed(op.routed, worker);
        case Kind::mix: return mix(op.mix, worker);
        case Kind::back_route: return back_route(op.back_route, worker);
        case Kind::back: return back_project(op.back, Rows(op.back), worker);
        case Kind::pack: return pack_panels(op.pack, worker);
        case Kind::pick: return pick(op.pick, worker);
        case Kind::top_k: return top_k(op.top_k, worker);
        case Kind::softmax: return softmax(op.softmax, worker);
        case Kind::sample: return sample(op.sample, worker);
        case Kind::noise: return noise(op.noise, worker);
        case Kind::backward: return backward(op.backward, worker);
        case Kind::delta: return (op.delta.gradient ? back_delta : delta)(op.delta, worker);
        case Kind::gates: return gates(op.gates, worker);
        case Kind::bounds:
        case Kind::walks:
        case Kind::spans: return;
    }
}
