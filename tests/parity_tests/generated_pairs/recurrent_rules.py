"""Grammar rules that reduce a sequence to a vector."""

import math

import numpy as np
from torch import nn

from .builder import PairBuilder, record_rule
from .frameworks import F, L


class RecurrentRules(PairBuilder):
    @record_rule
    def build_lstm(self, shape):
        link, module = L.LSTM(shape[1], 3), nn.LSTMCell(shape[1], 3)

        def reorder_gates(rows):
            return np.concatenate([rows[gate::4] for gate in (1, 2, 0, 3)])

        converters = {"weight_ih": (link.upward, "W"), "weight_hh": (link.lateral, "W"), "bias_ih": (link.upward, "b")}
        self.add_layers(
            link,
            module,
            is_one_to_one=False,
            **{
                key: lambda get, converter=converter: reorder_gates(get(*converter))
                for key, converter in converters.items()
            },
        )
        module.bias_hh.data.zero_()
        state_index = self.mutate_value("cell state instead of output", 0, 1)

        def run_reference(x):
            link.reset_state()
            return [link(step) for step in F.separate(x, 1)][-1]

        def run_port(x):
            state = None
            for step in x.unbind(1):
                state = module(step, state)
            return state[state_index]

        return run_reference, run_port, (3,)

    def add_rnn_stack(self, kind, layer_count, is_bidirectional, width):
        link = getattr(L, f"NStep{'Bi' * is_bidirectional}{kind}")(layer_count, width, 3, 0.0)
        module, gate_count = (
            getattr(nn, kind)(width, 3, layer_count, bidirectional=is_bidirectional),
            4 if kind == "LSTM" else 3,
        )
        converters = {}
        for index, part in enumerate(link):
            suffix = f"l{index // (1 + is_bidirectional)}" + "_reverse" * (is_bidirectional and index % 2)
            for key, letter, start in (
                ("weight_ih", "w", 0),
                ("weight_hh", "w", gate_count),
                ("bias_ih", "b", 0),
                ("bias_hh", "b", gate_count),
            ):
                names = [f"{letter}{start + gate}" for gate in range(gate_count)]
                converters[f"{key}_{suffix}"] = lambda get, part=part, names=names: np.concatenate(
                    [get(part, n) for n in names]
                )
        return self.add_layers(link, module, is_one_to_one=False, **converters)

    @record_rule
    def build_rnn_stack(self, shape):
        kind, layer_count, is_bidirectional = (
            self.choose_option("LSTM", "GRU"),
            self.choose_option(1, 2),
            self.draw_bool(),
        )
        link, module = self.add_rnn_stack(kind, layer_count, is_bidirectional, shape[1])
        step = self.mutate_value("wrong time step", -1, -2)

        def run_reference(x):
            return F.stack(link(*[None] * (2 if kind == "LSTM" else 1), list(F.separate(x)))[-1])[:, -1]

        return (
            run_reference,
            lambda x: module(x.transpose(0, 1))[0][step],
            (3 * (1 + is_bidirectional),),
        )  # the port is time-major

    @record_rule
    def build_attention(self, shape):
        width = shape[1]
        q, k, v, out = (self.add_layers(L.Linear(width, width), None)[0] for _ in range(4))
        module = nn.MultiheadAttention(width, self.mutate_layer("heads", 1, 2), batch_first=True)
        converters = {
            f"in_proj_{key}": lambda get, n=n: np.concatenate([get(part, n) for part in (q, k, v)])
            for key, n in (("weight", "W"), ("bias", "b"))
        }
        self.add_layers(
            None,
            module,
            **converters,
            out_proj__weight=lambda get: get(out, "W"),
            out_proj__bias=lambda get: get(out, "b"),
        )
        order = self.rng.permutation(3)

        def run_reference(x):
            projections = {i: (q, k, v)[i](x.reshape(-1, width)).reshape(x.shape) for i in order}
            weights = F.softmax(F.matmul(projections[0], projections[1], transb=True) / math.sqrt(width), 2)
            return out(F.sum(F.matmul(weights, projections[2]), 1) / x.shape[1])

        return run_reference, lambda x: module(x, x, x)[0].mean(1), (width,)
