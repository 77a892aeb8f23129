"""Small ONNX models, and ONNX Runtime as their oracle."""

import os
import warnings

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
INPUTS = ["X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P"]


def weights(op, inputs=3, hidden=4, directions=1, seed=0):
    """W, R and B of a node."""
    rng, rows = np.random.default_rng(seed), GATES[op] * hidden
    shapes = {"W": (directions, rows, inputs), "R": (directions, rows, hidden), "B": (directions, 2 * rows)}
    return {name: rng.uniform(-0.5, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}


def recurrent(op, present, outputs=("Y",), **attributes):
    """A node that reads X and whichever of its other inputs are in `present`."""
    names = [name if name == "X" or name in present else "" for name in INPUTS]
    while not names[-1]:
        names.pop()
    return helper.make_node(op, names, outputs, **attributes)


def graph(nodes, stored, inputs=None, outputs=("Y",)):
    """`stored` and `inputs` map names to arrays: initializers, and examples of the graph's inputs."""
    inputs = {"X": np.zeros(0, np.float32)} if inputs is None else inputs
    typed = {name: helper.np_dtype_to_tensor_dtype(array.dtype) for name, array in inputs.items()}
    return helper.make_graph(
        nodes,
        "graph",
        [helper.make_tensor_value_info(name, dtype, None) for name, dtype in typed.items()],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in stored.items()],
    )


def model(nodes, stored, inputs=None, outputs=("Y",), opset=18, functions=()):
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1), helper.make_opsetid("own", 1)]
    body = graph(nodes, stored, inputs, outputs)
    return helper.make_model(body, ir_version=9, opset_imports=opsets, functions=functions)


def run(model, **feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def side_by_side(y):
    """ONNX's [time, directions, batch, hidden] as [time, batch, directions * hidden]."""
    return y.transpose(0, 2, 1, 3).reshape(y.shape[0], y.shape[2], -1)


def export(module, example, path, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module.eval(), example, path, verbose=False, **options)
    return path


def quantised(dtype=np.int8, per_column=False, inputs=3, hidden=4):
    """A bidirectional DynamicQuantizeLSTM, its stored arrays, and the W, R and B that they stand for."""
    rng, limits = np.random.default_rng(1), np.iinfo(dtype)
    grid = (2, 4 * hidden) if per_column else (2,)
    plain = {"B": weights("LSTM", inputs, hidden, 2)["B"]}
    stored = dict(plain)
    for name, rows in [("W", inputs), ("R", hidden)]:
        stored[name] = rng.integers(limits.min, limits.max + 1, (2, rows, 4 * hidden)).astype(dtype)
        scale = stored[f"{name}_scale"] = rng.uniform(0.002, 0.004, grid).astype(np.float32)
        zero = stored[f"{name}_zero"] = rng.integers(limits.min + 100, limits.max - 100, grid).astype(dtype)
        steps = stored[name].astype(np.float32) - zero.reshape(2, 1, -1)
        plain[name] = (steps * scale.reshape(2, 1, -1)).transpose(0, 2, 1)
    names = ["X", "W", "R", "B", "", "", "", "", "W_scale", "W_zero", "R_scale", "R_zero"]
    attributes = {"domain": "com.microsoft", "hidden_size": hidden, "direction": "bidirectional"}
    return model([helper.make_node("DynamicQuantizeLSTM", names, ["Y"], **attributes)], stored), stored, plain


def folded():
    """Ways for a graph to compute a W of shape [1, 4, 3], by name: nodes, stored arrays and opset."""
    rng, node = np.random.default_rng(2), helper.make_node
    a, tall = (rng.uniform(-1, 1, shape).astype(np.float32) for shape in [(1, 4, 3), (1, 9, 3)])
    q, scales = rng.integers(-128, 128, (1, 4, 3)).astype(np.int8), np.float32([0.01, 0.002, 0.003, 0.004])

    def ints(**lists):
        return {name: np.int64(values) for name, values in lists.items()}

    return {
        "constant": ([node("Constant", [], ["W"], value=numpy_helper.from_array(a))], {}, 18),
        "typed field": ([node("Constant", [], ["W"], value=helper.make_tensor("", 1, a.shape, a.ravel()))], {}, 18),
        "typed f16 field": (
            [
                node("Constant", [], ["a"], value=helper.make_tensor("", 10, a.shape, a.astype(np.float16).ravel())),
                node("Cast", ["a"], ["W"], to=1),
            ],
            {},
            18,
        ),
        "lists": (
            [
                node("Constant", [], ["a"], value_floats=a.ravel().tolist()),
                node("Constant", [], ["s"], value_ints=[1, -1, 3]),
                node("Reshape", ["a", "s"], ["W"]),
            ],
            {},
            18,
        ),
        "unsorted": ([node("Identity", ["b"], ["W"]), node("Neg", ["a"], ["b"])], {"a": a}, 18),
        "through f16": ([node("Cast", ["a"], ["b"], to=10), node("CastLike", ["b", "a"], ["W"])], {"a": a}, 18),
        "transposed": (
            [node("Transpose", ["a"], ["b"]), node("Reshape", ["b", "s"], ["W"])],
            {"a": a, **ints(s=[1, 0, -1])},
            18,
        ),
        "attributes": (
            [
                node("Slice", ["a"], ["b"], starts=[2], ends=[-3], axes=[1]),
                node("Squeeze", ["b"], ["c"], axes=[0]),
                node("Unsqueeze", ["c"], ["W"], axes=[0]),
            ],
            {"a": tall},
            9,
        ),
        "backward slice": (
            [node("Slice", ["a", "s", "e", "x", "t"], ["W"])],
            {"a": tall, **ints(s=[-2], e=[-(2**63)], x=[-2], t=[-2])},
            18,
        ),
        "split": (
            [node("Split", ["a", "s"], ["b", "c", "d"], axis=1), node("Concat", ["d", "b"], ["W"], axis=-2)],
            {"a": tall, **ints(s=[1, 5, 3])},
            18,
        ),
        "even split": ([node("Split", ["a"], ["b", "W"], axis=1, num_outputs=2)], {"a": tall}, 18),
        "gather": ([node("Gather", ["a", "i"], ["W"])], {"a": tall[0], **ints(i=[[8, 0, -2, 0]])}, 18),
        "broadcast": (
            [
                node("Shape", ["a"], ["s"]),
                node("ConstantOfShape", ["s"], ["b"], value=numpy_helper.from_array(np.float32([0.25]))),
                node("Expand", ["r", "s"], ["c"]),
                node("Sub", ["b", "c"], ["d"]),
                node("Sqrt", ["b"], ["e"]),
                node("Add", ["d", "e"], ["W"]),
            ],
            {"a": a, "r": a[0, 0]},
            18,
        ),
        "tiled": ([node("Tile", ["a", "r"], ["W"])], {"a": a[:, :2, :1], **ints(r=[1, 2, 3])}, 18),
        "chosen": (
            [node("Equal", ["i", "j"], ["c"]), node("Where", ["c", "a", "b"], ["W"])],
            {"a": a, "b": a[0, 0], **ints(i=[[1], [0], [2], [1]], j=[1])},
            18,
        ),
        "weight norm": (
            [node("ReduceL2", ["a", "x"], ["n"]), node("Div", ["a", "n"], ["u"]), node("Mul", ["u", "g"], ["W"])],
            {"a": a, "g": a[..., :1], **ints(x=[2])},
            18,
        ),
        "dequantised": (
            [node("DequantizeLinear", ["q", "s", "z"], ["W"], axis=1)],
            {"q": q, "s": scales, "z": q[0, :, 0]},
            18,
        ),
        "fake quantised": (
            [node("QuantizeLinear", ["a", "s", "z"], ["q"]), node("DequantizeLinear", ["q", "s", "z"], ["W"])],
            {"a": a, "s": np.float32(0.005), "z": np.uint8(100)},
            18,
        ),
    }


def with_computed_weights(nodes, stored, opset=18):
    """An RNN node whose W comes from `nodes`."""
    rest = {name: array for name, array in weights("RNN").items() if name != "W"}
    return model([*nodes, recurrent("RNN", "WRB", hidden_size=4)], stored | rest, opset=opset)


def in_branches():
    """A GRU in each branch of an If. Both call their own weights W, and read R and B from outside."""
    stored = {name: weights("GRU", seed=seed) for seed, name in enumerate(["then", "else"])}
    branches = {
        f"{name}_branch": graph([recurrent("GRU", "WRB", ["Z"], hidden_size=4, name=name)], {"W": own["W"]}, {}, ["Z"])
        for name, own in stored.items()
    }
    outer = {name: stored["then"][name] for name in "RB"}
    inputs = {"X": np.zeros(0, np.float32), "flag": np.array(True)}
    return model([helper.make_node("If", ["flag"], ["Y"], **branches)], outer, inputs)


def in_function():
    """An LSTM inside a function, which gets its weights and its clip from the call."""
    inner = helper.make_node("LSTM", ["x", "w", "r", "b"], ["y"], hidden_size=4)
    inner.attribute.add(name="clip", ref_attr_name="limit", type=onnx.AttributeProto.FLOAT)
    opsets = [helper.make_opsetid("", 18)]
    function = helper.make_function("own", "Encoder", ["x", "w", "r", "b"], ["y"], [inner], opsets, ["limit"])
    call = helper.make_node("Encoder", ["X", "W", "R", "B"], ["Y"], domain="own", name="encoder", limit=0.3)
    return model([call], weights("LSTM"), functions=[function])
