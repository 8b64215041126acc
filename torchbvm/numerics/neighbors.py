"""An order for n points, and each one's nearest predecessors. The search is SciPy's, on the host."""

import numpy as np
import scipy

_GROWTH = 1.25  # of the tree from one round of queries to the next, so that most of what is found comes earlier


def untied(points: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Centred, and shaken a little: repeated points and regular grids would favour some neighbours by their rows."""
    centred = points - points.mean(0)
    return centred + 1e-9 * (np.abs(centred).max() or 1.0) * generator.standard_normal(points.shape)


def spread_first(points: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """(n,): nearly the maximin order, in which each point is as far as can be from those before it.

    Points are shuffled, then sorted by their distance from the nearest one before them in the shuffle. Those whose
    distance exceeds r are then all more than r apart, as in the exact order, which takes a loop over the points.
    """
    shuffled = generator.permutation(len(points))
    ordered = points[shuffled]
    distances = np.linalg.norm(ordered - ordered[predecessors(ordered, 1)[:, 0]], axis=1)
    distances[0] = np.inf
    return shuffled[np.argsort(-distances, kind="stable")]


def predecessors(points: np.ndarray, count: int, start: int = 0) -> np.ndarray:
    """(n - start, count): for each point from ``start`` on, the nearest earlier ones, and -1 where they run out."""
    found, done = np.full((len(points) - start, count), -1), start
    while done < len(points):
        end = min(len(points), max(int(_GROWTH * done) + 1, 2 * count))
        tree, rows, asked = scipy.spatial.KDTree(points[:end]), np.arange(done, end), int(1.4 * count) + 3
        while len(rows):
            nearest = tree.query(points[rows], np.arange(1, 1 + min(asked, end)))[1]
            earlier = nearest < rows[:, None]
            places = earlier.cumsum(1)
            row, column = (earlier & (places <= count)).nonzero()
            found[rows[row] - start, places[row, column] - 1] = nearest[row, column]
            rows, asked = rows[places[:, -1] < np.minimum(count, rows)], 2 * asked
        done = end
    return found


def nearest(points: np.ndarray, others: np.ndarray, count: int) -> np.ndarray:
    """(m, count): the points nearest to each of the others."""
    return scipy.spatial.KDTree(points).query(others, np.arange(1, 1 + count))[1]


def by_place(points: np.ndarray) -> np.ndarray:
    """(n,): an order in which any run of points lies close together."""
    return scipy.spatial.KDTree(points).indices
