"""Which cells of a row are empty, as a small decision tree for each column says from the others."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.tree import DecisionTreeClassifier
from torch import Tensor

from lit_pso.data.coding import to_features
from lit_pso.data.schema import Column
from lit_pso.data.series import is_clock

_LEAVES, _LEAST_ROWS = 32, 5


def gap_trees(x: Tensor, columns: Sequence[Column], given: int) -> list[dict[str, Any]]:
    """A tree for each modelled column with gaps, as plain data, fitted to (N, columns) cells.

    Fuller columns come first, and a tree sees only those before its own. It splits only where the
    gain is beyond chance, so cells that are empty at random get a single leaf.
    """
    gappy = [j for j in range(given, len(columns)) if columns[j].gaps]
    seen, trees = [i for i in range(len(columns)) if i not in gappy], []
    for j in sorted(gappy, key=lambda j: int(x[:, j].isnan().sum())):
        features, empty = _features(x, columns, seen), x[:, j].isnan().numpy()
        tree = DecisionTreeClassifier(
            criterion="entropy",
            min_samples_leaf=_LEAST_ROWS,
            max_leaf_nodes=_LEAVES,
            min_impurity_decrease=math.log2(features.size) / len(x),
            random_state=0,
        ).fit(features, empty)
        nodes = tree.tree_
        trees.append(
            {
                "place": j,
                "seen": list(seen),
                "feature": nodes.feature.tolist(),
                "threshold": nodes.threshold.tolist(),
                "children": [nodes.children_left.tolist(), nodes.children_right.tolist()],
                "chance": (nodes.value[:, 0] @ tree.classes_).tolist(),
            }
        )
        seen.append(j)
    return trees


def gap_chances(tree: dict[str, Any], x: Tensor, columns: Sequence[Column]) -> Tensor:
    """For each row, the chance that the tree's column is empty."""
    features, children = _features(x, columns, tree["seen"]), np.array(tree["children"])
    node, rows = np.zeros(len(x), int), np.arange(len(x))
    while len(rows := rows[children[0, node[rows]] >= 0]):
        own = node[rows]
        right = features[rows, np.take(tree["feature"], own)] > np.take(tree["threshold"], own)
        node[rows] = children[right.astype(int), own]
    return x.new_tensor(np.take(tree["chance"], node))


def is_outage(tree: dict[str, Any], columns: Sequence[Column]) -> bool:
    """Whether the tree first asks for the time, so that the values exist and were not recorded."""
    clocks = [is_clock(columns[i]) for i in tree["seen"] for _ in columns[i].feature_names]
    return tree["feature"][0] >= 0 and clocks[tree["feature"][0]]


def caused_gaps(trees: list[dict[str, Any]], columns: Sequence[Column]) -> list[int]:
    """The columns whose gaps go with other cells' values, directly or through other gaps."""
    caused = list[int]()
    for tree in trees:
        telling = [
            i in caused or not (columns[i].gaps and name == columns[i].feature_names[-1])
            for i in tree["seen"]
            for name in columns[i].feature_names
        ]
        if any(feature >= 0 and telling[feature] for feature in tree["feature"]):
            caused.append(tree["place"])
    return caused


def _features(x: Tensor, columns: Sequence[Column], seen: list[int]) -> np.ndarray:
    if not seen:
        return np.zeros((len(x), 1), np.float32)
    return to_features(x[:, seen], [columns[i] for i in seen]).float().numpy(force=True)
