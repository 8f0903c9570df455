"""Compare two sets of draws of a random op, where the candidate has a generator of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

Draws = Sequence[torch.Tensor]

# Each statistic is one number per draw, so the draws are independent whatever the elements do. With 16 or more of the
# reference's, Student's t exceeds 8 by chance less than once in a million.
T_LIMIT = 8.0
RESOLUTION = 0.01  # smaller differences, in units of the op's own variance, are put down to rounding


def _statistics(
    draws: torch.Tensor, mean: torch.Tensor, spread: float, shape: Sequence[int], rounding: float
) -> dict[str, torch.Tensor]:
    residuals = (draws.nan_to_num(0, 0, 0) - mean) / spread
    direction = mean / mean.square().mean().sqrt().clamp(min=1e-300)
    pairs = len(draws) // 2 * 2
    found = {
        "share of non-finite values": (~draws.isfinite()).double().mean(1),
        "share of zeros": (draws == 0).double().mean(1),
        "mean": residuals.mean(1),
        "scale": (residuals * direction).mean(1),
        "variance": residuals.square().mean(1),
        "mean deviation": residuals.abs().mean(1),
        "correlation between two calls": (residuals[0:pairs:2] * residuals[1:pairs:2]).mean(1),
    }
    if math.prod(shape) == draws.shape[1] > 1:
        spectrum = torch.fft.rfft(residuals).abs().square()
        autocorrelation = torch.fft.irfft(spectrum, draws.shape[1])[:, 1:] / draws.shape[1]
        found["strongest repetition within a call"] = autocorrelation.amax(1)
        noise = min((rounding / spread) ** 2, RESOLUTION)  # all that is left of a sum whose terms cancel
        for axis, size in enumerate(shape, 1):
            sums = residuals.view(-1, *shape).sum(axis, keepdim=True).flatten(1)
            found[f"variance of sums along axis {axis - 1}"] = (sums.square().mean(1) / size + 1e-9).clamp(noise).log()
    return found


def difference(reference: Draws, candidate: Draws, shape: Sequence[int], rounding: float) -> str | None:
    """Words for the first statistic that tells the two apart. Half of the reference's draws only fix the centre."""
    centre, own = torch.stack([draw.double() for draw in reference]).chunk(2)
    centre = centre.nan_to_num(0, 0, 0)
    mean, spread = centre.mean(0), max(math.sqrt(centre.var(0).mean()), rounding) or 1.0
    drawn = torch.stack([draw.double() for draw in candidate])
    # A value that is 0 in every draw is not random, so it has the usual tolerance. Terms that cancel give such values.
    is_always_zero = (centre == 0).all(0) & (own == 0).all(0)
    drawn = drawn.masked_fill(is_always_zero & (drawn.abs() <= rounding), 0)
    theirs = _statistics(drawn, mean, spread, shape, rounding)
    for name, expected in _statistics(own, mean, spread, shape, rounding).items():
        if count := len(theirs[name]):
            variance = max(float(expected.var()), float(theirs[name].var()) if count > 2 else 0)
            limit = T_LIMIT * math.sqrt(variance * (1 / count + 1 / len(expected))) + RESOLUTION
            found, wanted = theirs[name].mean(), expected.mean()
            if not abs(found - wanted) <= limit:
                return f"its {name} is {found:.3g} where the reference's is {wanted:.3g} ± {limit:.2g}"
    return None
