"""Mixed precision: choosing a bit-width for each matrix, as an exact multiple-choice knapsack."""

import numpy as np


def allocate(sizes: np.ndarray, costs: np.ndarray, budget: int) -> list[int]:
    """Choose an option for each item, for the least total cost at a total size within `budget`.

    `sizes` (integers) and `costs` are [items, options]. Dynamic programming keeps, after each item,
    the Pareto front of the partial choices in size and cost.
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
