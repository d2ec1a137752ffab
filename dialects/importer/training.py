"""Finding the model inside a graph that also saves, initialises and trains it."""

import re
from collections import defaultdict
from collections.abc import Sequence

from opkiln.dialects.importer.nodes import PLACEHOLDERS, VARIABLES, Nodes, ancestors

_MOST_CANDIDATES = 8
_SAVES = ("SaveV2", "Save", "SaveSlices")
_FEEDS = re.compile(r"Queue.*Dequeue|IteratorGetNext")
# What follows these does not depend on their inputs' values.
OF_SHAPES = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")
_UPDATES = re.compile(r"(Resource)?(Sparse)?Apply")
_NOT_INFERENCE = re.compile(rf"{_UPDATES.pattern}|Assign|.*Summary|.*CrossEntropy|L2Loss|InTopK")
_GRADIENT_NAMES = re.compile(r"(^|/)gradients(_\d+)?/")
_LOSS_NAMES = re.compile(r"(?i)loss|cost|entropy|accuracy")
_RESULT_NAMES = re.compile(r"(?i)output|predict|prob|logit|score")
_LAST_OPS = ("Softmax", "LogSoftmax", "Sigmoid", "ArgMax", "TopKV2")


def is_checkpointed(nodes: Nodes) -> bool:
    ops = {node.op for node in nodes.values()}
    return not ops.isdisjoint(_SAVES) and not ops.isdisjoint(VARIABLES)


def is_trained(nodes: Nodes) -> bool:
    return is_checkpointed(nodes) and any(_UPDATES.match(node.op) for node in nodes.values())


def fed(nodes: Nodes, names: Sequence[str]) -> list[str]:
    """Those of `names` that follow from an input, as the saver's and the initialisers' results do not."""
    found = set()
    for node in ancestors(nodes, names):
        is_input = node.op in PLACEHOLDERS or _FEEDS.match(node.op)
        if is_input or any(name in found for name in (*(port.node for port in node.inputs), *node.branches)):
            found.add(node.name)
    return [name for name in names if name in found]


def ranked_outputs(nodes: Nodes, listed: Sequence[str]) -> list[str]:
    """The likeliest first. A prediction uses as many weights as the loss does, but fewer inputs: it needs no labels."""
    # Sets as bits, since a large graph has one for each node.
    weights, inputs, readers = defaultdict[str, int](int), defaultdict[str, int](int), defaultdict[str, int](int)
    training, adds_weights, bit = set[str](), set[str](), 1
    for node in ancestors(nodes, listed):
        sources = [*(port.node for port in node.inputs), *node.branches]
        if _NOT_INFERENCE.match(node.op) or _GRADIENT_NAMES.search(node.name) or not training.isdisjoint(sources):
            training.add(node.name)
        elif node.op in (*VARIABLES, *PLACEHOLDERS) or _FEEDS.match(node.op):
            (weights if node.op in VARIABLES else inputs)[node.name] = bit
            bit *= 2
        elif node.op not in OF_SHAPES:
            for source in sources:
                weights[node.name] |= weights[source]
                inputs[node.name] |= inputs[source]
            if all(weights[source] != weights[node.name] for source in sources):
                adds_weights.add(node.name)
        for source in sources:
            readers[source] += 1

    def signs(name: str) -> int:
        is_named = bool(_RESULT_NAMES.search(name.rpartition("/")[2]))
        return 2 * is_named + 2 * (nodes[name].op in _LAST_OPS) + (not readers[name]) + (name in adds_weights)

    def rank(name: str) -> tuple[int, ...]:
        return bool(_LOSS_NAMES.search(name)), -weights[name].bit_count(), inputs[name].bit_count(), -signs(name)

    candidates = [name for name in listed if weights[name] and inputs[name] and signs(name)]
    return sorted(candidates, key=rank)[:_MOST_CANDIDATES]
