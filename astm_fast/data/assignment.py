"""The linear assignment problem, in NumPy alone."""

import numpy as np


def cheapest_pairs(costs: np.ndarray) -> list[tuple[int, int]]:
    """Pair each row of finite `costs` with a column, or each column if they are fewer, at the least sum.

    This is the Hungarian method: rows join one by one, each along the cheapest chain of displaced rows.

    Example:
        >>> cheapest_pairs(np.array([[1, 2], [1, 9]]))
        [(0, 1), (1, 0)]
    """
    rows, columns = costs.shape
    if rows > columns:
        return sorted((row, column) for column, row in cheapest_pairs(costs.T))
    nearest = costs.argmin(axis=1).tolist()
    if len(set(nearest)) == rows:
        return list(enumerate(nearest))
    reduced = costs.astype(np.float64)
    owner = np.full(columns + 1, -1)  # the last column stands for the row that is joining
    for row in range(rows):
        owner[columns], column = row, columns
        distance, source = np.full(columns, np.inf), np.zeros(columns, np.int64)
        visited = np.zeros(columns + 1, bool)
        while owner[column] >= 0:
            visited[column] = True
            unvisited = ~visited[:-1]
            closer = unvisited & (reduced[owner[column]] < distance)
            distance[closer], source[closer] = reduced[owner[column], closer], column
            column = int(np.where(unvisited, distance, np.inf).argmin())
            step = distance[column]
            reduced[owner[visited]] -= step
            reduced[:, ~unvisited] += step
            distance -= step
        while column != columns:
            owner[column], column = owner[source[column]], int(source[column])
    return sorted((int(row), column) for column, row in enumerate(owner[:-1]) if row >= 0)
