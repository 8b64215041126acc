"""What random points cannot see."""

from torchbvm.numerics.weighted import Estimate, WeightedPoints, kish_size


def as_probability(estimate: Estimate, points: WeightedPoints) -> Estimate:
    """Adds one point's worth to the error: an event that no point fell in shows no scatter, yet may have mass."""
    error = estimate.error.hypot(1 / kish_size(points.log_weights[0])) if points.random else estimate.error
    return Estimate(estimate.value.clamp(0, 1), error)
