"""The bidirectional sequence RNN on CUDA tensors, against the CPU's in f64."""

import itertools

import torch
import unpad
import unpad.torch
from gpu_case import DEVICE, GpuCase, assert_near


def arguments(linking, time_major, dtype):
    steps = (4, 3) if time_major else (3, 4)
    shapes = {"input": (*steps, 5)} | ({"aux_input": (*steps, 2)} if linking else {})
    for side, units, inputs in ("fw", 11, 5), ("bw", 4, 2 if linking == "parallel" else 5):
        shapes |= {f"{side}_weights": (units, inputs), f"{side}_recurrent_weights": (units, units)}
        shapes |= {f"{side}_bias": (units,), f"{side}_hidden_state": (3, units)}
        shapes |= {f"{side}_aux_weights": (units, 2)} if linking == "cross" else {}
    return {name: (torch.rand(shape) - 0.5).to(DEVICE, dtype) for name, shape in shapes.items()}


class SequenceRnn(GpuCase):
    def test_every_linking_and_order_of_axes(self):
        kinds = [("tanh", torch.float32, 1e-4, False), ("relu6", torch.float16, 4e-3, True)]
        for linking, time_major, kind in itertools.product([None, "cross", "parallel"], [False, True], kinds):
            activation, dtype, tolerance, merge = kind
            options = {"activation": activation, "time_major": time_major, "merge_outputs": merge}
            options |= {"parallel_linking": linking == "parallel", "lengths": [4, 0, 2]}
            with self.subTest(**options):
                tensors = arguments(linking, time_major, dtype)
                found = self.ours(unpad.torch.bidirectional_sequence_rnn, **tensors, **options)
                arrays = {name: tensor.double().numpy(force=True) for name, tensor in tensors.items()}
                for ours, expected in zip(found, unpad.bidirectional_sequence_rnn(**arrays, **options), strict=True):
                    assert (ours is None) == (expected is None)
                    if ours is not None:
                        assert ours.dtype == dtype
                        assert_near(ours, torch.from_numpy(expected), tolerance)

    def test_what_is_not_served_is_refused(self):
        with self.assertRaisesRegex(ValueError, "float64 cells are not served"):
            unpad.torch.bidirectional_sequence_rnn(**arguments(None, False, torch.float64))
        tensors = arguments(None, False, torch.float32)
        tensors["fw_bias"].requires_grad_()
        with torch.enable_grad(), self.assertRaisesRegex(RuntimeError, "need no gradient"):
            unpad.torch.bidirectional_sequence_rnn(**tensors)
