"""Seeded recurrent nodes, and the runtime's own provider as their oracle."""

import numpy as np
import onnx
import unpad.ort
from files import graphs
from onnx import helper, numpy_helper

onnxruntime = graphs.onnxruntime
RELEASE = tuple(map(int, onnxruntime.__version__.split(".")[:3]))

# How many of alpha and beta each takes.
ACTIVATIONS = {"Sigmoid": 0, "Tanh": 0, "Relu": 0, "Softsign": 0, "Softplus": 0, "LeakyRelu": 1, "Elu": 1}
ACTIVATIONS |= {"ThresholdedRelu": 1, "Affine": 2, "ScaledTanh": 2, "HardSigmoid": 2}
QUANTISED = "DynamicQuantizeLSTM"
OPS = [*graphs.GATES, QUANTISED]


def options(threads=1):
    made = onnxruntime.SessionOptions()
    made.log_severity_level, made.intra_op_num_threads = 4, threads
    return made


def both(model, threads=1):
    """Our session and the runtime's."""
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return unpad.ort.InferenceSession(source, options(threads)), onnxruntime.InferenceSession(source, options())


def claims(session):
    return [node.claimed for node in session.recurrent_nodes]


def assert_same(sessions, feeds, atol=1e-5, note=""):
    for ours, theirs in zip(*(session.run(None, feeds) for session in sessions), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=atol, strict=True, err_msg=note)


def random_attributes(rng, op, hidden, direction):
    attributes = {"hidden_size": hidden, "direction": direction}
    if rng.random() < 0.6:
        count = (1 + (direction == "bidirectional")) * {"GRU": 2, "RNN": 1}.get(op, 3)
        # Around a threshold, 8-bit activations may fall on either side.
        allowed = [name for name in ACTIVATIONS if op != QUANTISED or name != "ThresholdedRelu"]
        names = attributes["activations"] = rng.choice(allowed, count).tolist()
        if op == QUANTISED:
            # Behind gates above 1 a cell can blow up, and the rounding of its activations with it.
            names[::3] = rng.choice(["Sigmoid", "HardSigmoid", "Softsign", "Tanh"], count // 3).tolist()
        for position, name in enumerate(["activation_alpha", "activation_beta"]):
            needed = sum(ACTIVATIONS[each] > position for each in names) + int(rng.choice([-1, 0, 0, 1]))
            if needed > 0:
                attributes[name] = rng.uniform(0.1, 0.9, needed).tolist()
    if rng.random() < 0.4:
        attributes["clip"] = rng.uniform(0.2, 1.5)
    if op != "RNN":
        attributes["linear_before_reset" if op == "GRU" else "input_forget"] = int(rng.integers(2))
    return attributes


def quantise(rng, stored):
    """Replaces W and R by 8-bit matrices of like size, with their grids."""
    dtype, (directions, rows, _) = rng.choice([np.int8, np.uint8]), stored["W"].shape
    for name in "WR":
        grid = (directions, rows) if rng.random() < 0.5 else (directions,)
        # The runtime takes one zero point for all columns, and without VNNI it saturates beyond 7 bits.
        zero = 0 if dtype is np.int8 else int(rng.integers(100, 156))
        scale = np.abs(stored[name]).max() / 63 * rng.uniform(1, 1.5, grid)
        steps = stored[name].transpose(0, 2, 1) / scale.reshape(directions, 1, -1)
        stored[name] = (steps.round() + zero).astype(dtype)
        stored[f"{name}_scale"], stored[f"{name}_zero"] = scale.astype(np.float32), np.full(grid, zero, dtype)


def dequantised(model):
    """The model with a float LSTM in place of its first node, on the weights that its integers stand for."""
    model = onnx.load_from_string(model.SerializeToString())
    stored, lstm = {each.name: each for each in model.graph.initializer}, model.graph.node[0]
    for name in "WR":
        steps, scale, zero = (np.float32(numpy_helper.to_array(stored[name + end])) for end in ("", "_scale", "_zero"))
        grid = (len(steps), 1, -1)
        matrix = (steps - zero.reshape(grid)) * scale.reshape(grid)
        stored[name].CopyFrom(numpy_helper.from_array(matrix.transpose(0, 2, 1), name))
    lstm.op_type, lstm.domain = "LSTM", ""
    del lstm.input[len(graphs.INPUTS) :]
    return model


def node(op, present, outputs, **attributes):
    if op != QUANTISED:
        return graphs.recurrent(op, present, outputs, **attributes)
    inputs = [name if name in present else "" for name in graphs.INPUTS] + ["W_scale", "W_zero", "R_scale", "R_zero"]
    return helper.make_node(op, inputs, outputs, domain="com.microsoft", **attributes)


def random_model(op, seed):
    """A node with any attributes, optional inputs and outputs, and its inputs."""
    rng = np.random.default_rng([seed, OPS.index(op)])
    direction = str(rng.choice(["forward", "reverse", "bidirectional"]))
    count, width = 1 + (direction == "bidirectional"), int(rng.integers(1, 20))
    hidden = int(rng.choice([8, 13, 16, 35] if op == "RNN" else [1, 5, 16, 35]))
    steps, batch, is_lstm = int(rng.integers(1, 7)), int(rng.integers(1, 9)), "LSTM" in op

    def draw(*shape):
        return rng.uniform(-0.5, 0.5, shape).astype(np.float32)

    stored = graphs.weights("LSTM" if is_lstm else op, width, hidden, count, seed)
    stored["W"] /= np.float32(width**0.5)
    stored["R"] /= np.float32(hidden**0.5)
    if rng.random() < 0.3:
        del stored["B"]
    if is_lstm and rng.random() < 0.4:
        stored["P"] = draw(count, 3 * hidden)
    if op == QUANTISED:
        quantise(rng, stored)

    feeds = {"X": draw(steps, batch, width)}
    optional = {"sequence_lens": rng.integers(0, rng.choice([0, steps, steps, steps]) + 1, batch).astype(np.int32)}
    optional |= {name: draw(count, batch, hidden) for name in ["initial_h", "initial_c"][: 1 + is_lstm]}
    for name, array in optional.items():
        [{}, stored, feeds, feeds][rng.integers(4)][name] = array

    names = ["Y", "Y_h", "Y_c"][: 2 + is_lstm]
    kept = rng.choice(names)
    outputs = [name if name == kept or rng.random() < 0.6 else "" for name in names]
    nodes = [node(op, stored | feeds, outputs, **random_attributes(rng, op, hidden, direction))]
    read = [name for name in outputs if name == kept or (name and rng.random() < 0.8)]
    if "Y" in read and rng.random() < 0.6:
        order = [*rng.permutation(3), 3] if rng.random() < 0.8 else rng.permutation(4)
        nodes.append(helper.make_node("Transpose", ["Y"], ["T"], perm=list(map(int, order))))
        read = [*read[int(rng.random() < 0.8) :], "T"]
    return graphs.model(nodes, stored, feeds, rng.permutation(read).tolist(), int(rng.choice([7, 13, 14, 22]))), feeds


def plain_model(op, inputs=3, hidden=8, steps=5, batch=2, **attributes):
    """A bidirectional node that is fed all of its optional inputs, and those inputs."""
    rng, is_lstm = np.random.default_rng(0), "LSTM" in op
    stored = graphs.weights("LSTM" if is_lstm else op, inputs, hidden, 2)
    stored["R"] /= np.float32(hidden**0.5)
    if op == QUANTISED:
        quantise(rng, stored)
    feeds = {"X": rng.standard_normal((steps, batch, inputs), np.float32)}
    feeds["sequence_lens"] = rng.integers(min(steps, 1), steps + 1, batch).astype(np.int32)
    for name in ["initial_h", "initial_c"][: 1 + is_lstm]:
        feeds[name] = rng.uniform(-0.5, 0.5, (2, batch, hidden)).astype(np.float32)
    outputs = ["Y", "Y_h", "Y_c"][: 2 + is_lstm]
    attributes = {"hidden_size": hidden, "direction": "bidirectional", "name": "layer"} | attributes
    return graphs.model([node(op, stored | feeds, outputs, **attributes)], stored, feeds, outputs), feeds
