"""What random points cannot see."""

from torchbvm.numerics.weighted import Estimate, WeightedPoints, kish_size


def as_probability(estimate: Estimate, points: WeightedPoints) -> Estimate:
    """Adds one point's worth to the error: an event that no point fell in shows no scatter, yet may have mass."""
    value, error = estimate
    if points.random:
        one_point = 1 / kish_size(points.log_weights[0])
        error = error.hypot(one_point if one_point.dim() == error.dim() else one_point[..., None])
    return Estimate(value.clamp(0, 1), error)
