"""Pairs of sequence models that hold the same time steps in different layouts."""

import numpy as np
import torch
from torch.nn.utils.rnn import pack_padded_sequence

from .builder import describe_scaling, record_rule
from .frameworks import F
from .model_rules import GeneratedPair

# A layout divides the time steps into parts, on each of which a model runs its layers. It takes the steps' indices as
# a (batch, time) array, and the mask of those that are not padding.
LAYOUTS = {
    "batch-major": lambda indices, is_valid: [indices],
    "time-major": lambda indices, is_valid: [indices.T],
    "concatenated": lambda indices, is_valid: [indices[is_valid]],
    "packed": lambda indices, is_valid: [indices.T[is_valid.T]],
    "per sequence": lambda indices, is_valid: [row[mask] for row, mask in zip(indices, is_valid, strict=True)],
    "per step": lambda indices, is_valid: [row[mask] for row, mask in zip(indices.T, is_valid.T, strict=True)],
}
PADDED_LAYOUTS = ("batch-major", "time-major")


class SequencePair(GeneratedPair):
    has_channel_axis = False

    def build_models(self):
        self.is_random, self.takes_ids, is_ragged = self.draw_bool(0.7), self.draw_bool(0.3), self.draw_bool()
        self.length = self.choose_option(3, 4, 5, 8)  # 3 and 8 are also batch sizes of the verifier
        sample_shape = (self.length,) if self.takes_ids else (self.length, 4)
        reference_layouts = ("concatenated", "per sequence", "per step", *["batch-major"] * (not is_ragged))
        self.layouts = self.choose_option(*reference_layouts), self.choose_option(*LAYOUTS, *PADDED_LAYOUTS * 2)
        # The verifier pairs a hand-written mask by its shape alone.
        self.allows_handwritten_masks = not is_ragged and self.layouts[0] in ("batch-major", "concatenated")
        self.allows_handwritten_masks &= self.layouts[1] in PADDED_LAYOUTS
        if is_ragged:
            lengths = np.array([self.length, *sorted(self.rng.integers(1, self.length, 3), reverse=True)])
            self.lengths = lengths if self.layouts[0] == "per step" else self.rng.permutation(lengths)
            x = (
                self.rng.integers(1, 6, (4, *sample_shape))
                if self.takes_ids
                else self.rng.normal(size=(4, *sample_shape))
            )
            x[np.arange(self.length) >= self.lengths[:, None]] = 0
            self.inputs = {"x": x.astype("i" if self.takes_ids else "f")}
        else:
            self.lengths, self.input_shape = None, sample_shape
            self.other_shapes = [(self.length + 1, *sample_shape[1:])]
        rules = [self.build_embedding] * self.takes_ids + [self.build_dropout] * (
            self.is_random and self.draw_bool(0.4)
        )
        rules += [
            self.build_linear,
            *[self.build_step_layer] * self.rng.integers(1, 4),
            *[self.build_dropout] * self.is_random,
        ]
        split_reference, split_port, _ = self.build_splitting()
        reference_fn, port_fn, shape = self.build_sequence(() if self.takes_ids else (4,), *rules)
        if any(layout.startswith("per ") for layout in self.layouts):
            self.one_to_one_layers.clear()
        if self.layouts[1] in PADDED_LAYOUTS and self.draw_bool(0.6):
            finish_reference, finish_port, _ = self.build_sequence_outputs()
        else:
            reduction = self.build_final_state if self.draw_bool(0.4) else self.build_time_average
            finish_reference, finish_port, _ = self.build_sequence(
                shape, reduction, lambda shape: self.build_heads(*shape)
            )
        self.reference.function = lambda x: finish_reference(self.run_parts(0, reference_fn, split_reference(x)))
        self.port.function = lambda x: finish_port(self.run_parts(1, port_fn, split_port(x)))

    @property
    def has_square_batch(self):
        """In a fixed batch of as many sequences as steps, a `reshape` gives the other layout, which is correct too."""
        return self.lengths is not None and len(self.lengths) == self.length

    def start_call(self, x):
        lengths = np.full(len(x), x.shape[1]) if self.lengths is None else self.lengths
        self.is_valid = np.arange(x.shape[1]) < lengths[:, None]
        indices = np.arange(self.is_valid.size).reshape(self.is_valid.shape)
        self.part_indices = [LAYOUTS[layout](indices, self.is_valid) for layout in self.layouts]

    def run_parts(self, framework_index, function, parts):
        return [function(x) for self.step_indices, x in zip(self.part_indices[framework_index], parts, strict=True)]

    def get_shared_draws(self, key, kind, shape):
        return super().get_shared_draws(key, kind, (self.is_valid.size, shape[-1]))[self.step_indices]

    def join_parts(self, framework_index, parts):
        """A (batch, time, features) tensor. Steps that no part holds have arbitrary values."""
        indices = np.concatenate([part.ravel() for part in self.part_indices[framework_index]])
        positions = np.zeros(self.is_valid.shape, int)
        positions.flat[indices] = np.arange(len(indices))
        return (F.concat, torch.cat)[framework_index]([y.reshape(-1, y.shape[-1]) for y in parts], 0)[positions]

    def build_step_layer(self, shape):
        rules = [self.build_linear, self.build_activation, self.build_residual, self.build_shared_layer]
        return self.choose_option(*rules, *[self.build_dropout] * self.is_random)(shape)

    def build_linear(self, shape, width=None):
        link, module, shape = super().build_linear(shape, width)
        return lambda x: link(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1), module, shape

    @record_rule
    def build_splitting(self):
        can_scramble = self.layouts[1] == "time-major" and not self.takes_ids and not self.has_square_batch
        is_scrambled = can_scramble and self.mutate_specific("input reshaped instead of transposed", False, True)

        def split_input(framework_index, x):
            self.start_call(x)
            if is_scrambled and framework_index:
                return [x.reshape(x.shape[1], len(x), -1)]
            return [x.reshape(-1, *x.shape[2:])[indices] for indices in self.part_indices[framework_index]]

        return lambda x: split_input(0, x), lambda x: split_input(1, x), None

    @record_rule
    def build_sequence_outputs(self):
        """Each model returns its own layout, and the lengths: a list in the reference, and a tensor in the port."""
        causes = {"extra operation": {"name": "permute"}}
        is_scrambled = not self.has_square_batch and self.mutate_specific(
            "output reshaped instead of transposed", False, True, causes
        )
        length_offset = self.mutate_specific("lengths off by one", 0, 1)

        def run_reference(parts):
            lengths = self.is_valid.sum(1)
            if self.direct_call_index is not None:
                return self.join_parts(0, parts)[np.nonzero(self.is_valid)], F.identity(lengths.astype(float))
            return parts if self.layouts[0].startswith("per ") else parts[0], lengths.tolist()

        def run_port(parts):
            y = parts[0].transpose(0, 1).reshape(parts[0].shape) if is_scrambled else parts[0]
            is_padding = torch.tensor(~self.is_valid.flat[self.part_indices[1][0]], device=y.device)
            y = y.masked_fill(is_padding[..., None], 0) if self.layouts[0] == "concatenated" else y
            lengths = torch.tensor(self.is_valid.sum(1) - length_offset)
            if self.direct_call_index is not None:
                return self.join_parts(1, [y])[np.nonzero(self.is_valid)], lengths.double()
            return y, lengths

        return run_reference, run_port, None

    @record_rule
    def build_time_average(self, shape):
        name = "hard-coded length" if self.lengths is None else "padding counted in the mean"
        divides_by_constant = self.mutate_specific(name, False, True, {key: {} for key in describe_scaling(None)})

        def run_reference(parts):
            sequences = zip(F.separate(self.join_parts(0, parts)), self.is_valid.sum(1), strict=True)
            return F.stack([F.mean(sequence[:length], 0) for sequence, length in sequences])

        def run_port(parts):
            y = self.join_parts(1, parts)
            mask = torch.tensor(self.is_valid, device=y.device)[..., None]
            return (y * mask).sum(1) / (self.length if divides_by_constant else mask.sum(1))

        return run_reference, run_port, shape

    @record_rule
    def build_final_state(self, shape):
        link, module = self.add_rnn_stack("GRU", self.choose_option(1, 2), self.draw_bool(), shape[0])
        ignores_lengths = self.mutate_specific("padding not packed", False, True)

        def run_reference(parts):
            sequences = zip(F.separate(self.join_parts(0, parts)), self.is_valid.sum(1), strict=True)
            return link(None, [sequence[:length] for sequence, length in sequences])[0][-1]

        def run_port(parts):
            y, lengths = self.join_parts(1, parts).transpose(0, 1), self.is_valid.sum(1).tolist()
            return module(y if ignores_lengths else pack_padded_sequence(y, lengths, enforce_sorted=False))[1][-1]

        return run_reference, run_port, (3,)
