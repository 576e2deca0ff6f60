"""A constructor's `graph` argument."""

import os
import pkgutil
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from astm_fast.layouts import Layout, LayoutLike, get_layout

GraphLike = LayoutLike | np.ndarray

_CLASS_PATH = re.compile(r"(\w+\.)+\w+")
_LAYOUT_FILE = (".json", ".yaml", ".yml", ".txt")


def resolve_graph(
    graph: GraphLike, graph_args: Mapping[str, Any] | None, num_point: int | None
) -> tuple[Layout | None, np.ndarray]:
    """The layout, unless the graph came from a class or as an array, and the physical graph `(K, V, V)`."""
    layout = None
    if isinstance(graph, np.ndarray) and graph.ndim > 1:
        adjacency = graph
    elif isinstance(graph, str) and _names_a_class(graph):
        try:
            graph_class = pkgutil.resolve_name(graph)
        except (ImportError, AttributeError) as error:
            raise ValueError(f"cannot import the graph class {graph!r}: {error}") from error
        adjacency = np.asarray(graph_class(**(graph_args or {})).A)
    else:
        layout = get_layout(graph.tolist() if isinstance(graph, np.ndarray) else graph)
        adjacency = layout.adjacency()
    if adjacency.ndim != 3 or adjacency.shape[1] != adjacency.shape[2]:
        raise ValueError(f"expected a graph of shape (K, V, V), not {adjacency.shape}")
    if num_point is not None and num_point != adjacency.shape[1]:
        raise ValueError(f"num_point is {num_point}, but the graph has {adjacency.shape[1]} joints")
    return layout, adjacency


def _names_a_class(graph: str) -> bool:
    is_file = graph.lower().endswith(_LAYOUT_FILE) or os.path.exists(graph)
    return bool(_CLASS_PATH.fullmatch(graph)) and not is_file
