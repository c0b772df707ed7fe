"""Choosing one width for each matrix: a multiple-choice knapsack, solved exactly."""

import numpy as np


def allocate(sizes: np.ndarray, costs: np.ndarray, budget: int) -> list[int]:
    """The option of each item that has the least total cost at a total size within `budget`.

    `sizes` (integers) and `costs` are [items, options]. Dynamic programming keeps, after each item,
    the partial choices that no other beats in both size and cost.
    """
    options = sizes.shape[1]
    least_after = sizes.min(1)[::-1].cumsum()[::-1] - sizes.min(1)
    size, cost = np.zeros(1, np.int64), np.zeros(1)  # of each partial choice
    origins = []
    for item_sizes, item_costs, reserved in zip(sizes, costs, least_after, strict=True):
        size, cost = (size[:, None] + item_sizes).ravel(), (cost[:, None] + item_costs).ravel()
        kept = np.lexsort((cost, size))
        kept = kept[size[kept] + reserved <= budget]
        if not len(kept):
            raise ValueError("The budget is less than the smallest options need.")
        lowest_before = np.minimum.accumulate(np.append(np.inf, cost[kept]))[:-1]
        kept = kept[cost[kept] < lowest_before]
        size, cost = size[kept], cost[kept]
        origins.append(kept.astype(np.int32))

    state, chosen = len(cost) - 1, []
    for kept in reversed(origins):
        state, option = divmod(int(kept[state]), options)
        chosen.append(option)
    return chosen[::-1]
