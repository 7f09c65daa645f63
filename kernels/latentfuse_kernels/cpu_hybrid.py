"""The ops of hybrid models, through csrc. hybrid_program.h lays out their fields."""

from torch import Tensor

from latentfuse_kernels.arguments import WINDOW, Attention, DeltaNet, Layout
from latentfuse_kernels.cpu_program import Program

DROP, APPLY, BACK = range(3)


def delta(
    program: Program, projected: Tensor, layer: DeltaNet, snapshots: Tensor, layout: Layout, gradient: Tensor | None
) -> Tensor:
    """With a `gradient`, its backward op."""
    shape, rows, values = layer.shape, len(projected), layer.shape.heads * layer.shape.value_dim
    if layout.walks is None or layer.norm.eps is None:
        raise ValueError("a DeltaNet needs the layout's walks, and a norm with an eps")
    out = program.result(rows, values if gradient is None else shape.outputs)
    parts = program.result(0 if gradient is None else rows, shape.heads, 2 * shape.key_dim + 3 * shape.value_dim)
    walks = program.indices("walks", layout.walks, len(layout.walks))
    program.check("walks", "walks", walks, len(layout.walks), rows, len(snapshots))
    program.add(
        "delta",
        program.activations("projected", projected, [rows, shape.outputs]),
        *program.typed("convolution", layer.convolution, [shape.channels, WINDOW + 1]),
        *program.typed("log_rates", layer.log_rates, [shape.heads]),
        *program.typed("step_bias", layer.step_bias, [shape.heads]),
        *(*program.typed("norm.weight", layer.norm.weight, [shape.value_dim]), float(layer.norm.eps), 0.0),
        *(rows, shape.key_heads, shape.heads, shape.key_dim, shape.value_dim, walks),
        *(program.address("snapshots", snapshots, [len(snapshots), *shape.state]), out.data_ptr()),
        *(0 if gradient is None else program.activations("gradient", gradient, [rows, values]), parts.data_ptr()),
    )
    return out


def gates(program: Program, way: int, both: Tensor, layer: Attention, *sources: Tensor) -> Tensor:
    """`sources` are as many as the way reads of: x, the gradient at q, k and v, and that at the gated x."""
    rows, queries, rest = len(both), layer.heads * layer.head_dim, 2 * layer.kv_heads * layer.head_dim
    widths = {"both": 2 * queries + rest, "x": queries, "at_qkv": queries + rest, "at_gated": queries}
    out = program.result(rows, {DROP: queries + rest, APPLY: queries, BACK: 2 * queries + rest}[way])
    given = zip(widths, [both, *sources], strict=False)
    addresses = [program.activations(name, tensor, [rows, widths[name]]) for name, tensor in given]
    addresses += [0] * (len(widths) - len(addresses))
    program.add("gates", way, *addresses, rows, layer.heads, layer.head_dim, rest, out.data_ptr())
    return out
