"""The tolerance rule, on the flat values of one tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

# How many times eager PyTorch's own error is allowed, by bytes per element. Over 4,824 comparisons the worst right
# kernel scored 2.04 and the subtlest wrong one 99; at 16, an error of 10% would pass in bf16.
FACTOR = {8: 16.0, 4: 16.0, 2: 4.0}
STORED_FACTOR = {8: 4.0, 4: 4.0, 2: 2.0}  # for the rounding of a tensor that is updated in place
NOISE_FACTOR = 12.0  # times the largest change that float32 rounding errors made in three trials
FEW_ELEMENTS = 32  # with fewer, a yardstick's largest error can be small by luck
SENTINEL = 9e8  # a fill value such as -1e9 or finfo.min must not set the scale for its neighbours
OWN_NOISE_FACTOR = {4: 64.0, 2: 8.0}  # times the most that rounding errors moved that element in four trials
OUTLYING_SHARE = 0.002  # of the elements may pass their own limit: trials miss some that lie at a threshold
SMALLEST_OWN_LIMIT = 1e-30  # a value that underflowed may have been scaled up since
MOST_ONE_STEP_OFF = 0.35  # rounding noise moves few elements; truncating in place of rounding moves half


def largest(values: torch.Tensor) -> float:
    return float(values.abs().nan_to_num(0, 0, 0).max()) if values.numel() else 0.0


def is_continuous(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


@dataclass(frozen=True)
class Expected:
    eager: torch.Tensor
    truth: torch.Tensor  # from the float64 run
    limit: float = 0.0
    own_limits: torch.Tensor | None = None  # for each element, on its own scale
    bias_limit: float | None = None  # as a share of the mean magnitude
    free: torch.Tensor | None = None  # where an allowed precision overflows, so that anything goes
    one_step: bool = False  # floats rounded to integers or to fp8
    biased_by_ties: bool = False  # many values lie exactly half-way, where rounding rules differ
    same_kind: bool = True  # NaN, +inf and -inf must not stand in for each other
    keeps_nan: bool = False  # or at least, an infinity must not stand in for a NaN
    may_spread: bool = False  # a rewrite may carry a NaN or an infinity to other elements
    may_heal: bool = False  # and may avoid one
    others: tuple[torch.Tensor, ...] = ()  # what the reference gives if its near-ties fall otherwise
    alternative: torch.Tensor | None = None  # the values of the elements that do not depend on a planted NaN
    excused: int = 0  # how many elements may be wrong, where the ties are too many to try each way

    @property
    def scale(self) -> float:
        return largest(self.truth.double())

    def wrong(self, values: torch.Tensor) -> torch.Tensor:
        wrong = self._wrong_floats(values) if is_continuous(self.eager.dtype) else self._wrong_steps(values)
        if self.others:
            options = torch.stack([option.double() for option in (self.truth, *self.others)])
            low, high = options.amin(0) - self.limit, options.amax(0) + self.limit
            between = options.isfinite().all(0) & (values.double() >= low) & (values.double() <= high)
            repeated = values.double().expand_as(options)  # torch 2.11 does not broadcast it
            wrong &= ~(between | torch.isclose(repeated, options, 0, self.limit, equal_nan=True).any(0))
        if self.alternative is not None:
            wrong &= ~((values.double() - self.alternative).abs() <= self.limit)
        return wrong if self.free is None else wrong & ~self.free

    def accepts(self, values: torch.Tensor) -> bool:
        return self.is_within_limit(values) and not self.has_outliers(values) and not self.is_biased(values)

    def is_within_limit(self, values: torch.Tensor) -> bool:
        return int(self.wrong(values).sum()) <= self.excused

    def errors(self, values: torch.Tensor) -> torch.Tensor:
        """Zero where `wrong` alone decides: at values that are not finite, and after a near-tie."""
        truth = self.truth.double()
        errors = values.double() - truth
        counted = errors.isfinite() & self.eager.isfinite() & ~_sentinels(self.eager) & (errors.abs() <= self.limit)
        for other in self.others:
            counted &= other == truth
        return errors.where(counted if self.free is None else counted & ~self.free, 0)

    def outlying(self, values: torch.Tensor) -> torch.Tensor:
        if self.own_limits is None:
            return torch.zeros_like(values, dtype=torch.bool)
        return self.errors(values).abs() > self.own_limits

    def has_outliers(self, values: torch.Tensor) -> bool:
        return int(self.outlying(values).sum()) > self.excused + 2 + OUTLYING_SHARE * len(values)

    def bias(self, values: torch.Tensor) -> float:
        """The mean error away from zero, or upwards if that is larger, as a share of the mean magnitude."""
        errors = self.errors(values)
        return max(float((errors * self.truth.sign()).nansum()), float(errors.sum()), key=abs) / self._magnitude

    def is_biased(self, values: torch.Tensor) -> bool:
        return self.bias_limit is not None and abs(self.bias(values)) > self.bias_limit

    @property
    def _magnitude(self) -> float:
        return float(self.truth.double()[self.eager.isfinite() & ~_sentinels(self.eager)].abs().nansum()) or 1.0

    def on_own_scales(self, yardsticks: Sequence[torch.Tensor]) -> Expected:
        """Allow each element the error that eager PyTorch, or a yardstick, makes in those that are no larger."""
        finfo, sizes = torch.finfo(self.eager.dtype), self.truth.double().abs().nan_to_num(0, 0, 0)
        errors = torch.stack([self.errors(values).abs() for values in (self.eager, *yardsticks)]).amax(0)
        ascending, order = sizes.sort()
        no_larger = torch.searchsorted(ascending, 2 * sizes, right=True).clamp(min=min(FEW_ELEMENTS, len(sizes)))
        limits = torch.maximum(errors[order].cummax(0).values[no_larger - 1], finfo.eps * sizes)
        least = max(SMALLEST_OWN_LIMIT, finfo.tiny * finfo.eps)
        return replace(self, own_limits=FACTOR[self.eager.element_size()] * limits.clamp(min=least))

    def without_bias(self, yardsticks: Sequence[torch.Tensor], eps: float) -> Expected:
        """Rounding errors average out, but for that of one constant, which all elements share."""
        if len(self.eager) < FEW_ELEMENTS:
            return self
        mean_error = max(float(self.errors(values).abs().sum()) for values in (self.eager, *yardsticks))
        return replace(self, bias_limit=2 * mean_error / self._magnitude + eps * (0.5 + len(self.eager) ** -0.5))

    def with_own_noise(self, trials: Sequence[torch.Tensor], eps: float) -> Expected:
        """Allow for elements that are small by cancellation. `trials` had rounding errors of the size of `eps`."""
        if self.own_limits is None or not trials:
            return replace(self, own_limits=None, bias_limit=None)
        moves = torch.stack([(values.double() - self.truth).abs().nan_to_num(torch.inf) for values in trials]).amax(0)
        own_limits = torch.maximum(self.own_limits, OWN_NOISE_FACTOR[2 if eps > 1e-4 else 4] * moves)
        bias_limit = self.bias_limit and self.bias_limit + 4 * max(abs(self.bias(values)) for values in trials)
        return replace(self, own_limits=own_limits, bias_limit=bias_limit)

    def _wrong_floats(self, values: torch.Tensor) -> torch.Tensor:
        values, eager, truth = values.double(), self.eager.double(), self.truth.double()
        sentinel = _sentinels(self.eager)
        close = (values - truth).abs() <= self.limit
        close |= values == truth.to(self.eager.dtype)  # which is an infinity just past the largest number
        close |= sentinel & ((values - eager).abs() <= self.limit + 4 * torch.finfo(self.eager.dtype).eps * eager.abs())
        wrong = eager.isfinite() & truth.isfinite() & ~close
        if self.may_spread:
            wrong &= values.isfinite()
        if not self.may_heal:
            undefined = ~eager.isfinite() & ~truth.isfinite()
            wrong |= undefined & values.isfinite()
            if self.same_kind:
                wrong |= undefined & _identical(eager, truth) & ~_identical(values, eager)
            if self.keeps_nan:
                wrong |= eager.isnan() & truth.isnan() & ~values.isnan()
        return wrong

    def _wrong_steps(self, values: torch.Tensor) -> torch.Tensor:
        if self.may_heal:
            return torch.zeros_like(values, dtype=torch.bool)
        steps, eager, truth = (_steps(tensor.to(self.eager.dtype)) for tensor in (values, self.eager, self.truth))
        differs = (steps != eager) & (steps != truth)
        few = self.biased_by_ties or values.numel() < FEW_ELEMENTS or differs.float().mean() <= MOST_ONE_STEP_OFF
        if self.one_step and few:
            return differs & ((steps < torch.minimum(eager, truth) - 1) | (steps > torch.maximum(eager, truth) + 1))
        return differs

    def with_noise(self, noise: float, coarsest_eps: float) -> Expected:
        """Allow for an ill-conditioned result that eager PyTorch happened to get nearly right."""
        if self.eager.dtype == torch.float64 and coarsest_eps < 1e-10:
            noise *= 2.0**-29
        limit = max(self.limit, NOISE_FACTOR * noise)
        if self.eager.numel() < FEW_ELEMENTS:
            limit = max(limit, 4 * noise * coarsest_eps / 2.0**-23)
        return replace(self, limit=limit)


def _identical(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return (first == second) | (first.isnan() & second.isnan())


def _steps(tensor: torch.Tensor) -> torch.Tensor:
    """Integers as they are, and fp8 values by their rank."""
    if not tensor.is_floating_point():
        return tensor.view(torch.uint8).long() if tensor.dtype == torch.bool else tensor.long()
    code = tensor.view(torch.uint8).long()
    return torch.where(tensor.float().isnan(), 1000, torch.where(code < 128, code, 128 - code))


def _sentinels(eager: torch.Tensor) -> torch.Tensor:
    finfo = torch.finfo(eager.dtype)
    is_fill = (eager <= -min(SENTINEL, finfo.max / 2)) & (eager == -largest(eager.clamp(max=0)))
    return (eager.abs() == finfo.max) | (is_fill & (is_fill.sum() > 1))


def expect(
    eager: torch.Tensor,
    truth: torch.Tensor,
    yardsticks: Sequence[tuple[float, torch.Tensor]] = (),
    before: torch.Tensor | None = None,
) -> Expected:
    """max|candidate - truth| <= K * max(max|eager - truth|, eps * max|truth|), or a coarser yardstick's own factor."""
    if not is_continuous(eager.dtype):
        return Expected(eager, truth, others=tuple(values for _, values in yardsticks))
    finfo, size, truth = torch.finfo(eager.dtype), eager.element_size(), truth.double()
    counted = eager.isfinite() & truth.isfinite() & ~_sentinels(eager)
    error, scale = (eager - truth)[counted].abs(), largest(truth[counted])
    limit = FACTOR[size] * max(largest(error), finfo.eps * scale)
    if before is not None and before.shape == eager.shape:
        update = largest((truth - before.double())[counted])
        beyond_storage = largest((error - finfo.eps * truth[counted].abs()).clamp(min=0))
        stored = STORED_FACTOR[size] * max(largest(error), finfo.eps * scale / 2)
        limit = min(limit, max(stored, FACTOR[size] * max(beyond_storage, finfo.eps * update)))
    free = torch.zeros_like(counted)
    for factor, values in yardsticks:
        limit = max(limit, factor * largest((values - truth)[counted]))
        free |= values.isfinite() != truth.isfinite()
    smallest = finfo.tiny * (finfo.eps if eager.dtype == torch.float16 else 1)  # a GPU may flush what is below
    return Expected(eager, truth, max(limit, smallest), free if free.any() else None)
