"""A problem made ready to run: the model on its device, and one forward pass at a time."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from gradcli import randomness, ranks
from gradcli.digests import digest
from gradcli.engine import choices, kernels
from gradcli.engine.borrow import borrowed, default_dtype, plain_torch, state_of
from gradcli.engine.channels import ChannelsLast, is_channels_last
from gradcli.engine.equilibria import Equilibria
from gradcli.engine.failures import blaming, described, described_inputs
from gradcli.engine.graph import recorded_bytes, walk
from gradcli.engine.heap import kept_heap, settled_objects
from gradcli.engine.journal import samples_digest
from gradcli.engine.memory import is_out_of_memory
from gradcli.engine.reading import Reader
from gradcli.engine.rewrites import Plain
from gradcli.engine.watch import Watch
from gradcli.errors import InputError
from gradcli.loading.inputs import prepared
from gradcli.loading.items import leaves
from gradcli.loading.losses import NotPerSample
from gradcli.loading.losses.base import main_tensor
from gradcli.loading.problem import Problem, Settings
from gradcli.loading.samples import Batch
from gradcli.precision import working


@dataclass(frozen=True)
class Group:
    """Samples that have been read but not yet collated."""

    positions: list[int]
    items: list[Any]

    def __len__(self) -> int:
        return len(self.positions)

    def pick(self, samples: Sequence[int]) -> "Group":
        return Group([self.positions[i] for i in samples], [self.items[i] for i in samples])


@dataclass(frozen=True)
class Run:
    """One forward pass, with its graph.

    Attributes:
        earlier: Under `supervise_all`, the outputs at the states before the last.
        scores: The model's output, where that is a small tensor with a row per sample.
        shapes: The shape of one sample's part of each input.
        shown: The types and shapes of the inputs, output and target, in a sentence.
    """

    group: Group
    batch: Batch
    output: Any
    earlier: list[Any]
    losses: Tensor
    columns: dict[str, Tensor]
    scores: Tensor | None
    shapes: tuple[tuple[int, ...], ...]
    shown: str
    watch: Watch

    def footprint(self) -> int:
        """The bytes of its results. Only the graph shows those inside a call such as `lstm`."""
        return max(self.watch.footprint, recorded_bytes(self.losses.grad_fn, self.watch.constant))


class Session:
    """Valid only inside `opened`.

    Attributes:
        parameters: The parameters under study. No others require grad.
        shapes: Their shapes; a complex parameter counts as pairs of real numbers.
        positions: The samples under study.
        equilibria: The model's equilibrium layers, if it has any.
        converts: Whether watched passes keep images channels-last.
        keeps_sums: Whether a variance may come from running sums.
    """

    equilibria: Equilibria

    def __init__(self, problem: Problem, settings: Settings, per_sample: bool) -> None:
        choices.validate(settings)
        self.model, self.samples, self.loss = problem.model, problem.samples, problem.loss
        self.settings, self.journal = settings, problem.journal
        self.device = choices.device_of(settings)
        self.dtype = choices.dtype_of(settings, self.model)
        self.positions = choices.positions_of(settings, len(self.samples))
        self.reader = Reader(self.samples, settings.seed, ahead=self.device.type == "cuda")
        self.parameters: dict[str, Tensor] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.keeps_sums = True
        self._implicit = problem.implicit
        self._per_sample, self._copies = per_sample, not problem.disposable
        self._labels_checked = self._pins = False
        self.converts = self.device.type == "cpu" and self._gains_from_channels_last()
        self._state: list[Tensor] = []
        self._buffers: list[tuple[nn.Module, str, Tensor, Tensor]] = []
        self._versions: list[int] = []

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Set the model and torch up for the analysis, and put both back afterwards."""
        if any(map(nn.parameter.is_lazy, chain(self.model.parameters(), self.model.buffers()))):
            raise InputError(
                "model: a lazy layer has no weights yet. Load a checkpoint, or call the model once."
            )
        dtype = None if self.dtype == choices.own_dtype(self.model) else self.dtype
        with (
            kept_heap(self._keeps_large_blocks()),
            settled_objects(),
            randomness.preserved(self.device),
            plain_torch(self.device, self.settings.tf32),
            default_dtype(dtype),
            borrowed(self.model, lambda tensor: self._moved(tensor, dtype, self._copies)),
            self.reader,
        ):
            self._identify()
            self.model.train(self.settings.mode == "train")
            self.equilibria = Equilibria(self.model, self._implicit)
            self.parameters = self._chosen()
            chosen = set(map(id, self.parameters.values()))
            for parameter in self.model.parameters():
                parameter.requires_grad_(id(parameter) in chosen)
            self.shapes = {
                name: (*p.shape, 2) if p.is_complex() else tuple(p.shape)
                for name, p in self.parameters.items()
            }
            self._state = [*state_of(self.model), *self.parameters.values()]
            self._buffers = [
                (module, name, buffer, buffer.data)
                for module in self.model.modules()
                for name, buffer in module.named_buffers(recurse=False)
            ]
            self.converts &= not self.equilibria.layers  # whose solvers run unwatched
            self._versions = [-1] * len(self._buffers)
            self._pins = self.device.type == "cuda"  # only now, since pinned memory is never freed
            yield

    def _identify(self) -> None:
        """Tell the journal which weights these are, and see that all ranks have the same."""
        if self.journal is None and ranks.size() == 1:
            return
        weights = digest(list(self.model.parameters()))
        if self.journal is not None:
            self.journal.begin(weights)
        if ranks.size() > 1:
            ranks.use(self.device)
            ranks.require_alike("their weights", ranks.exchanged("the weights", weights))
            group = self.read(self.positions[:: 1 + len(self.positions) // 8].tolist())
            data = len(self.samples), samples_digest(self.samples, group.positions, group.items)
            ranks.require_alike("their data", ranks.exchanged("the data", data))

    def _keeps_large_blocks(self) -> bool:
        return True

    def _gains_from_channels_last(self) -> bool:
        """Not where autograd gives the result: in that layout its sums for a bias lose digits."""
        return self._per_sample

    def _chosen(self) -> dict[str, Tensor]:
        return choices.parameters_of(self.settings, self.model)

    def _called(self, batch: Batch) -> Any:
        return self.model(*batch.args, **batch.kwargs)

    def read(self, positions: Sequence[int]) -> Group:
        group = Group(list(positions), self.reader.read(list(positions)))
        if self.journal is not None:
            self.journal.saw(group.positions, group.items)
        return group

    def extents(self, group: Group) -> Sequence[int]:
        """A measure of each sample's size; all zero where the data has one shape."""
        return self.samples.extents(group.items) or [0] * len(group)

    def is_ragged(self, group: Group) -> bool:
        """Whether the samples differ in size, so that collating them may pad some."""
        return len(set(self.extents(group))) > 1

    def forward(self, group: Group, watched: bool = True, variation: int = 0) -> Run:
        """Run the model and the loss. The same group and `variation` give the same dropout."""
        with self.reader.generators:
            run = self._channels_last(group, variation) if watched else None
            run = run or self._forward(group, watched, variation, None)
        self.reader.read_ahead()
        return run

    def _channels_last(self, group: Group, variation: int) -> Run | None:
        """The pass in the faster layout, until once that has been of no use."""
        if not self.converts:
            return None
        channels, self.converts = ChannelsLast(), False
        try:
            run = self._forward(group, True, variation, channels)
        except Exception as error:
            if channels.produced and not is_out_of_memory(error):
                return None
            self.converts = True
            raise
        if not channels.produced:
            return run
        hidden = run.watch.unseen or any(map(is_channels_last, leaves(run.output)))
        self.converts = channels.holds() and not hidden
        return run if self.converts else None

    def _forward(
        self, group: Group, watched: bool, variation: int, channels: ChannelsLast | None
    ) -> Run:
        randomness.reseed(self.settings.seed, group.positions[0], variation, device=self.device)
        self._reset_buffers()
        with blaming(group.positions):
            batch = self.samples.collate(group.items)
        shared = not self.samples.collates_copies
        args, kwargs = self._moved((batch.args, batch.kwargs), self.dtype, shared)
        target = self._moved(batch.target, working(self.dtype))
        batch = prepared(self.model, replace(batch, args=args, kwargs=kwargs, target=target))
        inputs = (*batch.args, *batch.kwargs.values())
        shapes = tuple(tuple(value.shape[1:]) for value in inputs if isinstance(value, Tensor))
        given = described_inputs(batch)
        watch = Watch(len(group), self._state if watched else (), self.dtype, channels)
        with blaming(group.positions, given), watch if watched else Plain():
            *earlier, output = self.equilibria.outputs(
                self._called, batch, group.positions, self.device
            )
        with blaming(group.positions):
            losses = self._losses(output, batch)
            if earlier:
                losses = torch.stack([*(self._losses(o, batch) for o in earlier), losses]).mean(0)
        if watched and self.device.type == "cpu" and watch.footprint >= 4 * kernels.LEAST:
            kernels.hasten(walk(losses.grad_fn), len(group))
        scores = main_tensor(output)
        shown = (
            f"A batch of {len(group)} goes in as {given}. The output is {described(scores)} "
            f"and the target {described(batch.target)}."
        )
        small = (
            scores is not None
            and scores.shape[:1] == losses.shape
            and scores.shape[1:].numel() <= 4096
        )
        scores = scores.detach() if small and scores is not None else None
        columns = self.loss.columns(output, batch)
        return Run(group, batch, output, earlier, losses, columns, scores, shapes, shown, watch)

    def _losses(self, output: Any, batch: Batch) -> Tensor:
        if not self._labels_checked:
            count = self.loss.class_count(output, batch)
            if count is not None:
                self.samples.check_outputs(count)
            self._labels_checked = True
        try:
            return self.loss.per_sample(output, batch)
        except NotPerSample:
            if self._per_sample:
                raise
            return (self.loss.total(output, batch) / batch.size).expand(batch.size)

    def _reset_buffers(self) -> None:
        """Start each pass from the same buffers, so that no result depends on earlier batches."""
        for number, (module, name, buffer, contents) in enumerate(self._buffers):
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer)
            if self.model.training or buffer._version != self._versions[number]:
                buffer.data = contents.to(buffer.dtype, copy=True)
                self._versions[number] = buffer._version

    def _moved(self, value: Any, dtype: torch.dtype | None, fresh: bool = True) -> Any:
        """A copy on the device, with floating-point tensors in `dtype`. Models write to inputs."""
        if isinstance(value, Tensor):
            if dtype is not None and value.is_complex():
                dtype = working(dtype).to_complex()
            elif not value.is_floating_point():
                dtype = None
            # From pinned memory, the copy to a GPU does not hold up the host.
            pinned = self._pins and value.is_cpu and value.layout == torch.strided
            pinned = pinned and value.is_contiguous()
            source = value.detach().pin_memory() if pinned else value.detach()
            moved = source.to(self.device, dtype, non_blocking=pinned, copy=fresh)
            return moved.requires_grad_(value.requires_grad)
        if isinstance(value, PackedSequence):  # its batch sizes must stay on the host
            packed: Any = value._replace(data=self._moved(value.data, dtype, fresh))
            return packed.to(self.device)
        if isinstance(value, Mapping):
            mapping: Any = copy(value)
            mapping.update({key: self._moved(item, dtype, fresh) for key, item in value.items()})
            return mapping
        if isinstance(value, tuple | list):
            items = [self._moved(item, dtype, fresh) for item in value]
            return getattr(value, "_make", type(value))(items)
        return value.to(self.device) if hasattr(value, "to") else value
