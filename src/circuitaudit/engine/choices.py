"""Reads the log-probabilities of answers off a run, whatever their length and number."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from circuitaudit.engine.backend import Edit, Index, Readout, Run

Pick = tuple[int, int]  # a token of the batch, and the id whose probability is read there
Member = Sequence[Pick]  # one teacher-forced text
Group = Sequence[Member]  # an answer or a foil


class Choices:
    """Sums each member's steps, then pools each group's members. It stays on the run's device."""

    def __init__(self, groups: Sequence[Group], normalised: bool) -> None:
        """With `normalised` false, the steps are logits."""
        members = [member for group in groups for member in group]
        picks = np.array([pick for member in members for pick in member], dtype=np.int64)
        tokens, inverse = np.unique(picks[:, 0], return_inverse=True)
        self._readout = Readout(tokens, (inverse, picks[:, 1].copy()), normalised)
        indices = _padded_ranges(list(map(len, members))), _padded_ranges(list(map(len, groups)))
        self._indices_on = lru_cache(1)(
            lambda device: [torch.as_tensor(index, device=device) for index in indices]
        )

    def summed(self, run: Run, edit: Edit | None) -> Tensor:
        """For each group, the log of its members' summed probability."""
        return self._members(run, edit, padding=-torch.inf).logsumexp(-1)

    def averaged(self, run: Run, edit: Edit | None) -> Tensor:
        """For each group, its members' mean log-probability."""
        members = self._members(run, edit, padding=0)
        _, of_groups = self._indices_on(members.device)
        return members.sum(-1) / (of_groups >= 0).sum(-1)

    def _members(self, run: Run, edit: Edit | None, padding: float) -> Tensor:
        """[groups, the most members in one]."""
        steps = run.read(edit, self._readout).values.double()
        of_members, of_groups = self._indices_on(steps.device)
        members = _followed_by(steps, 0)[of_members].sum(-1)
        return _followed_by(members, padding)[of_groups]


def _padded_ranges(sizes: list[int]) -> Index:
    """Consecutive numbers, cut into rows of these sizes. Short rows are filled with -1."""
    is_used = np.arange(max(sizes)) < np.array(sizes)[:, None]
    index = np.full(is_used.shape, -1, dtype=np.int64)
    index[is_used] = np.arange(sum(sizes))
    return index


def _followed_by(values: Tensor, padding: float) -> Tensor:
    return torch.nn.functional.pad(values, (0, 1), value=padding)
