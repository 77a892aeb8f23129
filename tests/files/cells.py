"""Descriptions of small cells that are not built in."""

from unpad._program import Builder


def normalised_lstm(inputs=3, hidden=4):
    """Its gates are centred, and its output is both states, so no two of its widths are alike."""
    builder = Builder()
    x, h, c = builder.input("x", inputs), builder.state("h", hidden), builder.state("c", hidden)
    weight_ih, weight_hh = (
        builder.matrix("weight_ih", inputs, 4 * hidden),
        builder.matrix("weight_hh", hidden, 4 * hidden),
    )
    gates = x @ weight_ih + h @ weight_hh
    gates = (gates - gates.sum() / gates.width) * builder.vector("gain", 4 * hidden)
    i, f, g, o = (gates[..., gate * hidden : (gate + 1) * hidden] for gate in range(4))
    c = f.apply("sigmoid") * c + i.apply("sigmoid") * g.apply("tanh")
    h = o.apply("sigmoid") * c.apply("tanh")
    return builder.description([h, c], {"y": builder.push("concat", [h, c], 2 * hidden)[..., 1:]})


def every_operation():
    builder = Builder()
    x, h = builder.input("x", 2), builder.state("h", 4)
    sums = builder.push("concat", [x, h], 6) @ builder.matrix("weight", 6, 4) + builder.vector("bias", 4)
    running = builder.push({"cumsum": {"groups": 2, "from_last": True}}, [sums], 4)
    shuffled = builder.push({"gather": [3, 0, 0, 1]}, [running - running.largest().detach()], 4)
    seed = builder.push({"seed": 0}, [], 4)
    spikes = builder.push("custom", [shuffled > -1, seed, shuffled, seed * 0.5], 4)
    h = spikes.select(h, sums.apply("tanh"))
    return builder.description([h], {"y": h[..., 1:3] / (abs(h).sum() + 1)})
