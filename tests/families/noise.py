"""Recording the random numbers that ranks draw, and giving them all to one process."""

import itertools
from collections import defaultdict

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lit_pso import pso
from tests.families.runs import wrap_phases


class Tape(TorchDispatchMode):
    """Keeps what each piece of a fit's work draws. Given two ranks' tapes, it draws those instead.

    Ranks take alternate rows of a global batch, so their noise is put together the same way.
    """

    def __init__(self, ranks=()):
        super().__init__()
        self.draws, self._ranks, self._key = defaultdict(list), ranks, None

    def attach(self, model, data):
        """Listen to the model's phases, and to the making of its batches."""

        def taped(function, key):
            def call(*args):
                with self:
                    self._key = key(args)
                    result = function(*args)
                self._key = None
                return result

            return call

        def place(args):
            return model.progress.phase, model.progress.step, "step" if args else "other"

        def build_with_whole_draws(schema, build=model.build):
            build(schema)
            for part in model.modules():
                for method in ("sample", "sample_given"):
                    if isinstance(part, pso.DownDensity) and hasattr(part, method):
                        setattr(part, method, self._as_one_draw(getattr(part, method)))

        batches = itertools.count()
        data.training_batch = taped(data.training_batch, lambda _: (next(batches), "batch"))
        model.build = build_with_whole_draws
        wrap_phases(model, lambda work, phase: work if phase.shared_noise else taped(work, place))

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return self._drawn(result) if torch.Tag.nondeterministic_seeded in function.tags else result

    def _as_one_draw(self, sample):
        """A down density deals its rows out among its parts at random, in no order to follow."""

        def call(*args):
            key, self._key = self._key, None
            points = sample(*args)
            self._key = key
            return self._drawn(points)

        return call

    def _drawn(self, values):
        if self._key is None:
            return values
        earlier = self.draws[self._key]
        if self._ranks and not same(*(rank[self._key] for rank in self._ranks)):
            pair = [rank[self._key][len(earlier)] for rank in self._ranks]
            values.copy_(pair[0] if same(pair[:1], pair[1:]) else _interleaved(pair, values.shape))
        earlier.append(values.to("cpu", copy=True))
        return values


def same(first, second):
    return len(first) == len(second) and all(map(torch.equal, first, second))


def _interleaved(pair, shape):
    axis = next((i for i, size in enumerate(shape) if size != pair[0].shape[i]), 0)
    return torch.stack(pair, axis + 1).flatten(axis, axis + 1).narrow(axis, 0, shape[axis])
