"""Writes `keras-2.zip` or `keras-3.zip`: one model in each of Keras's formats, and what its layers compute.

Run it with `keras` or `tf_keras` as its argument. The archives here are from Keras 3.16 and tf_keras 2.22.
"""

import importlib
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np

keras = importlib.import_module(sys.argv[1])
layers, version = keras.layers, 3 if sys.argv[1] == "keras" else 2
rng = np.random.default_rng(0)
X = rng.standard_normal((2, 5, 3), np.float32)
ALL = {"return_sequences": True}


class Doubling(layers.LSTM):
    def call(self, sequences, initial_state=None, **options):
        return super().call(2 * sequences, initial_state=initial_state, **options)


def both(name, layer, **options):
    return layers.Bidirectional(layer, name=name, **options)


top = [
    layers.LSTM(4, name="lstm_1", **ALL),
    layers.LSTM(4, name="lstm", activation="softsign", recurrent_activation="hard_sigmoid", **ALL),
    layers.LSTM(2, name="backwards", go_backwards=True, activation="elu", use_bias=False, **ALL),
    layers.GRU(4, name="gru", **ALL),
    layers.GRU(4, name="reset_before", reset_after=False, activation="softplus", **ALL),
    layers.GRU(2, name="no_bias", use_bias=False, activation="leaky_relu", **ALL),
    layers.SimpleRNN(4, name="relu", activation="relu", **ALL),
    layers.SimpleRNN(4, name="linear", activation=None, **ALL),
    layers.LSTM(4, name="selu", activation="selu", recurrent_activation="hard_sigmoid", **ALL),
    layers.RNN(layers.GRUCell(4), name="of_a_cell", **ALL),
    both("both", layers.GRU(4, **ALL)),
    both("unlike", layers.LSTM(2, **ALL), backward_layer=layers.LSTM(2, activation="relu", go_backwards=True, **ALL)),
    both("summed", layers.SimpleRNN(4, **ALL), merge_mode="sum"),
    layers.RNN([layers.LSTMCell(2, name="lower"), layers.GRUCell(4, name="upper")], name="stacked", **ALL),
    Doubling(4, name="subclass", **ALL),
]
nested = [layers.LSTM(3, name="first", activation="relu", **ALL), both("second", layers.LSTM(2, **ALL))]
inner = keras.Sequential([keras.Input((None, 3)), nested[0], layers.Dense(3), nested[1]], name="inner")
x = keras.Input((None, 3))
model = keras.Model(x, [layer(x) for layer in [*top, inner]])
model.set_weights([rng.uniform(-0.6, 0.6, weight.shape) for weight in model.get_weights()])
expected = {layer.name: np.asarray(layer(X)) for layer in [*top, *nested]}

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    np.savez(folder / "expected.npz", x=X, **expected)
    model.save(str(folder / "model.keras"))
    model.save(str(folder / "model.h5"))
    model.save_weights(str(folder / "model.weights.h5"))
    if version == 2:
        model.save_weights(str(folder / "weights.h5"))
    with zipfile.ZipFile(Path(__file__).with_name(f"keras-{version}.zip"), "w", zipfile.ZIP_LZMA) as archive:
        for file in sorted(folder.iterdir()):
            archive.write(file, file.name)
