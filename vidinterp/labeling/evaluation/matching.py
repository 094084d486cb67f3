"""Finding and matching overlapping boxes, in all frames at once."""

from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from vidinterp.annotations.boxes import compute_box_iou

_CHUNK_PAIRS = 2**16
_LINK_STAGES = (0.75, 0.4, 0)
# The weighted sum of the corners orders boxes nearly by x1, and differs between distinct boxes.
_POSITION_WEIGHTS = (1, 1e-4 * 2**0.5, 1e-4 * 3**0.5, 1e-4 * 5**0.5)


class Pairs(NamedTuple):
    """Indices into two sets of boxes or tubes, and the IoU of each pair."""

    first: np.ndarray
    second: np.ndarray
    iou: np.ndarray

    def take(self, indices: np.ndarray) -> Self:
        return type(self)(self.first[indices], self.second[indices], self.iou[indices])


def find_overlaps(
    groups: np.ndarray,
    boxes: np.ndarray,
    other_groups: np.ndarray,
    other_boxes: np.ndarray,
    min_iou: float = 0,
) -> Pairs:
    """Return the pairs of `boxes` and `other_boxes` in one group with an IoU over `min_iou`."""
    # Such a pair shares over `min_iou` of a box's width and height, so the other crosses its core.
    cores = boxes + min_iou * (boxes[:, [2, 3, 0, 1]] - boxes)
    # NumPy orders complex numbers lexicographically, so these keys sort by group and then by x.
    order = np.argsort(left_edges := other_groups + 1j * other_boxes[:, 0], kind="stable")
    others = other_boxes[order]
    right_edges = np.maximum.accumulate(other_groups[order] + 1j * others[:, 2])
    starts = np.searchsorted(right_edges, groups + 1j * cores[:, 0], side="right")
    stops = np.searchsorted(left_edges[order], groups + 1j * cores[:, 2])
    counts, chunks = np.maximum(stops - starts, 0), []
    tops, bottoms = others[:, 1].copy(), others[:, 3].copy()
    for rows in np.array_split(np.arange(len(boxes)), counts.sum() // _CHUNK_PAIRS + 1):
        n = counts[rows]
        j = np.arange(n.sum()) + np.repeat(stops[rows] - n.cumsum(), n)
        is_near = (tops[j] < cores[rows, 3].repeat(n)) & (bottoms[j] > cores[rows, 1].repeat(n))
        i, j = rows.repeat(n)[is_near], j[is_near]
        iou = compute_box_iou(boxes.take(i, axis=0), others.take(j, axis=0))
        chunks.append(Pairs(i, order[j], iou).take(np.flatnonzero(iou > min_iou)))
    return Pairs(*map(np.concatenate, zip(*chunks, strict=True)))


def match_greedily(pairs: Pairs, costs: np.ndarray) -> Pairs:
    """Return the pairs that are accepted in order of `costs`, if both members are still unmatched.

    Equal costs keep their order. Each iteration accepts every pair that is both members' best.
    """
    size = max(pairs.first.max(initial=0), pairs.second.max(initial=0)) + 1
    accepted, is_matched = [pairs.take(np.arange(0))], np.zeros((2, size), bool)
    while len(costs):
        is_best = _is_minimum(pairs.first, costs, size) & _is_minimum(pairs.second, costs, size)
        accepted.append(best := pairs.take(np.flatnonzero(is_best)))
        is_matched[0, best.first] = is_matched[1, best.second] = True
        remaining = np.flatnonzero(~(is_matched[0][pairs.first] | is_matched[1][pairs.second]))
        pairs, costs = pairs.take(remaining), costs[remaining]
    return Pairs(*map(np.concatenate, zip(*accepted, strict=True)))


def match_detections(scores: np.ndarray, pairs: Pairs, thresholds: np.ndarray) -> np.ndarray:
    """Return the true positives [detections, thresholds], for `pairs` of detections and truth.

    In order of score, each detection takes the unmatched true instance with the highest IoU, if
    that reaches the threshold. Equal scores keep their order. There are up to 15 `thresholds`, in
    ascending order: each is one bit, so that one pass over the pairs serves them all.
    """
    pairs = pairs.take(pairs.iou >= thresholds[0])
    count, true_count = len(scores), pairs.second.max(initial=0) + 1
    # Detections compete only within a connected component, so all components advance together.
    components = _label_components(pairs.first, pairs.second + count, count + true_count)
    ranks = np.empty(count, int)
    ranks[np.argsort(components[:count] - 1j * scores, kind="stable")] = np.arange(count)
    pairs = pairs.take(np.argsort(ranks[pairs.first] - 1j * pairs.iou, kind="stable"))
    reached_bits = (1 << np.searchsorted(thresholds, pairs.iou, side="right")).astype("u2") - 1
    matched_bits, taken_bits = np.zeros(len(scores), "<u2"), np.zeros(true_count, "u2")
    counts = np.bincount(components[pairs.first])
    stops = counts.cumsum()
    indices = stops - counts  # of each component's next pair
    while (is_active := indices < stops).any():
        indices, stops = indices[is_active], stops[is_active]
        i, j = pairs.first[indices], pairs.second[indices]
        bits = reached_bits[indices] & ~(matched_bits[i] | taken_bits[j])
        matched_bits[i] |= bits
        taken_bits[j] |= bits
        indices += 1
    octets = matched_bits.view(np.uint8).reshape(-1, 2)
    return np.unpackbits(octets, 1, len(thresholds), bitorder="little").view(bool)


def link_tubes(steps: np.ndarray, boxes: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return each box's tube index. Boxes one step apart link one to one, highest IoU first.

    The tubes do not depend on the order of the rows. Ties of IoU are resolved by the boxes'
    corners, and where boxes coincide, the highest `scores` link to each other.
    """
    positions = sum(boxes[:, i] * weight for i, weight in enumerate(_POSITION_WEIGHTS))
    order = np.lexsort((-scores, steps + 1j * positions))
    steps, boxes, indices = steps[order], boxes.take(order, axis=0), np.arange(len(steps))
    successors, has_predecessor = indices.copy(), np.zeros(len(steps), bool)
    # Linking the closest boxes first gives the same tubes, from far fewer pairs in a crowded frame.
    for min_iou in _LINK_STAGES:
        i, j = np.flatnonzero(successors == indices), np.flatnonzero(~has_predecessor)
        pairs = find_overlaps(steps[i] + 1, boxes.take(i, 0), steps[j], boxes.take(j, 0), min_iou)
        links = match_greedily(pairs, -pairs.iou)
        successors[i[links.first]], has_predecessor[j[links.second]] = j[links.second], True
    tubes = np.empty(len(steps), int)
    tubes[order] = _label_components(indices, successors, len(steps))
    return tubes


def _label_components(sources: np.ndarray, targets: np.ndarray, node_count: int) -> np.ndarray:
    """Return each node's connected component, in the undirected graph with these edges."""
    graph = coo_array((np.ones(len(sources)), (sources, targets)), (node_count, node_count))
    return connected_components(graph, directed=False)[1]


def _is_minimum(members: np.ndarray, costs: np.ndarray, member_count: int) -> np.ndarray:
    """Return whether each pair is the first with the lowest cost among those of its member."""
    lowest_costs, first_indices = np.full(member_count, np.inf), np.full(member_count, len(costs))
    np.minimum.at(lowest_costs, members, costs)
    indices = np.flatnonzero(costs == lowest_costs[members])
    np.minimum.at(first_indices, members[indices], indices)
    is_minimum = np.zeros(len(costs) + 1, bool)
    is_minimum[first_indices] = True
    return is_minimum[:-1]
