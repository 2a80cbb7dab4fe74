"""A short race of plain SGD against SGD with TrAct, each at its own best learning rate."""

import math
from collections.abc import Iterator
from itertools import count, islice

import numpy as np
import torch
from torch import Tensor

from gradcli.engine.engine import Engine
from gradcli.engine.loop import plain_gradients
from gradcli.engine.tally import Totals
from gradcli.errors import RunError

BATCH = 32
_JUDGED = 512
_CHECKS = 50
# Learning rates are 10^(k/4). The sweep takes every other k, then those around the best.
_SWEEP = range(-12, 5, 2)
_LIMITS = range(-48, 25)
# A run whose loss grows by this factor has diverged.
_DIVERGED = 100

Curves = dict[int, np.ndarray]
"""For each k, the lowest loss so far at each check."""


class Trial:
    """Trains the session's working copy of the weights, and puts them back after each run."""

    def __init__(self, engine: Engine, steps: int) -> None:
        self._engine, self._session = engine, engine.session
        positions, _ = engine.usable()
        self.batch = min(BATCH, len(positions))
        random = np.random.default_rng([self._session.settings.seed, 2])
        self._judged = random.permutation(positions)[:_JUDGED]
        whole = len(positions) - len(positions) % self.batch
        epochs = (random.permutation(positions)[:whole].reshape(-1, self.batch) for _ in count())
        self._minibatches = list(islice((batch for epoch in epochs for batch in epoch), steps))
        self._checks = np.unique(np.linspace(0, steps, _CHECKS + 1).round().astype(int))[1:]
        self._chunk = max(self.batch, engine.batches.largest)
        self._start = self._loss()
        self._plain = self._swept(False)

    def race(self) -> dict[str, float]:
        """The trial's columns, for the λ that the engine's preconditioner has."""
        plain, tract = self._plain, self._swept(True)
        goal = max(min(curve[-1] for curve in curves.values()) for curves in (plain, tract))
        steps_plain, _, k_plain = self._fastest(plain, goal)
        steps_tract, _, k_tract = self._fastest(tract, goal)
        same = (tract if k_plain in tract else self._curves([k_plain], True))[k_plain]
        figures = {
            "speedup": steps_plain / steps_tract,
            "steps_plain": steps_plain,
            "steps_tract": steps_tract,
            "lr_plain": _rate(k_plain),
            "lr_tract": _rate(k_tract),
            "trial_loss": goal,
            "speedup_same_lr": steps_plain / self._steps(same, goal) or math.nan,
        }
        return figures if goal < self._start else dict.fromkeys(figures, math.nan)

    def _steps(self, curve: np.ndarray, goal: float) -> float:
        return min(self._checks[curve <= goal].tolist(), default=math.inf)

    def _fastest(self, curves: Curves, goal: float) -> tuple[float, float, int]:
        return min((self._steps(curve, goal), curve[-1], k) for k, curve in curves.items())

    def _swept(self, tract: bool) -> Curves:
        """Extend the sweep until the best rate has both its neighbours, so it is never an end."""
        curves: Curves = {}
        wanted = list(_SWEEP)
        while wanted:
            curves |= self._curves(wanted, tract)
            best = min(curves, key=lambda k: (curves[k][-1], k))
            around = (best - 2, best - 1, best + 1, best + 2)
            wanted = [k for k in around if k not in curves and k in _LIMITS]
        return curves

    def _curves(self, wanted: list[int], tract: bool) -> Curves:
        """A run of training is serial, so it is the rates that ranks share out."""
        curves, stage = Totals(), f"trial {'with' if tract else 'without'} TrAct"
        self._engine.fold_units(
            stage,
            [np.concatenate(self._minibatches)] * len(wanted),
            curves,
            lambda n: curves.add(wanted[n], self._curve(wanted[n], tract)),
            wanted,
        )
        return {k: curves.sums[k] for k in wanted}

    def _curve(self, k: int, tract: bool) -> np.ndarray:
        engine, parameters = self._engine, self._session.parameters
        before = [parameter.data for parameter in parameters.values()]
        losses = np.full(len(self._checks), self._start)
        try:
            for parameter in parameters.values():
                parameter.data = parameter.data.clone()
            for check, minibatches in enumerate(np.split(self._minibatches, self._checks[:-1])):
                for minibatch in minibatches:
                    self._step(minibatch, _rate(k), tract)
                engine.tract.apply({})
                engine.advance(minibatches.size)
                loss = self._loss()
                if not loss <= self._start + _DIVERGED * abs(self._start):
                    break
                losses[check] = loss
        except RunError:
            pass  # the weights, and so a later layer's inputs, have overflowed
        finally:
            engine.tract.apply({})
            for parameter, data in zip(parameters.values(), before):
                parameter.data = data
        return np.minimum.accumulate(losses.clip(max=self._start))

    def _step(self, minibatch: np.ndarray, rate: float, tract: bool) -> None:
        parameters = self._session.parameters
        if tract:
            self._engine.tract.fit(minibatch)
        loss = torch.cat(list(self._losses(minibatch))).mean()
        for name, grad in plain_gradients(loss, parameters).items():
            data = parameters[name].data
            data = torch.view_as_real(data) if data.is_complex() else data
            data.sub_(grad.view(data.shape), alpha=rate)

    def _loss(self) -> float:
        size = self.batch if self._engine.batches.behaviour.interacting else self._chunk
        parts = np.array_split(self._judged, max(1, len(self._judged) // size))
        with torch.no_grad():
            losses = [losses for part in parts for losses in self._losses(part)]
        return float(torch.cat(losses).double().mean())

    def _losses(self, positions: np.ndarray) -> Iterator[Tensor]:
        session = self._session
        group = session.read(positions.tolist())
        solitary = self._engine.batches.behaviour.solitary
        for part in [group.pick([i]) for i in range(len(group))] if solitary else [group]:
            yield session.forward(part, watched=False).losses


def _rate(k: int) -> float:
    return 10 ** (k / 4)
