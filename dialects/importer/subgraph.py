"""The part of a model that lies between some inputs and outputs, and tracing it."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from opkiln.dialects.importer import graphdef, liveness, stablehlo
from opkiln.dialects.importer.model import Model
from opkiln.dialects.importer.nodes import (
    CONSTANTS,
    FORWARDING,
    GROUP,
    PLACEHOLDERS,
    VARIABLES,
    Node,
    Nodes,
    Port,
    ancestors,
    origins,
    postorder,
)
from opkiln.dialects.stablehlo import checks, hlo, program, size_rules
from opkiln.dialects.stablehlo.checks import Check
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.dialects.tensorflow.declare import Op
from opkiln.dialects.tensorflow.ops import OPS
from opkiln.errors import Error, InvalidValueError, UnsupportedError, blame, require
from opkiln.signature import Array

Observer = Callable[[str, Op, dict[str, Any], list[Tensor]], None]

_STRUCTURE = {*PLACEHOLDERS, *CONSTANTS, *VARIABLES, *FORWARDING, GROUP, "NoOp", "Assert", stablehlo.CALL}
# TensorFlow runs these for their checks alone, if they are control inputs.
_ASSERTS = ("Assert", "CheckNumerics")
# Ops on a variable, and the same on its value.
_ON_VALUES = {"ResourceGather": "GatherV2", "ResourceGatherNd": "GatherNd", "VariableShape": "Shape"}
_WRITING = ("Assign", "Apply", "Scatter", "SparseApply", "StridedSliceAssign", "CountUpTo", "Rng", "Stateful")
# These need oneDNN only where that attribute is qint8.
_ONEDNN_IF_SIGNED = {"QuantizedConv2D": "Tfilter", "QuantizedAvgPool": "T"}
_QINT8 = 11


class _Conditions(NamedTuple):
    """What a node asks of a call, if the node turns out to count."""

    values: list[Check]
    sizes: size_rules.Rules


class _BranchError(UnsupportedError):
    """Later conditionals pass this on as it is."""


def is_supported(node: Node) -> bool:
    return bool(node.branches) or node.op in _STRUCTURE or _ON_VALUES.get(node.op, node.op) in OPS


def _needs_onednn(node: Node) -> bool:
    signed = _ONEDNN_IF_SIGNED.get(node.op)
    if signed and signed in node.attrs and node.attrs[signed].type == _QINT8:
        return True
    return node.op in OPS and OPS[node.op].needs_onednn


def walk(nodes: Nodes, outputs: Iterable[Port], given: Collection[Port], branches: bool = True) -> list[Port]:
    """The tensors that `outputs` are made from, back to those `given`, each after its own sources."""

    def sources(port: Port) -> Sequence[Port]:
        if port in given:
            return ()
        node = nodes[port.node]
        found = node.sources(port.output)
        for source in found:
            if source.node not in nodes:
                raise InvalidValueError(f"node {node.name!r} reads {source.node!r}, which is not in the graph")
        return found[:1] if node.branches and not branches else found

    return postorder(outputs, sources)


class Subgraph:
    """What is needed for `outputs`, once the conditionals that are settled already have lost their dead sides."""

    def __init__(
        self, model: Model, inputs: Collection[Port], outputs: Sequence[Port], fixed: Mapping[Port, Array]
    ) -> None:
        self._nodes, self._outputs, self._given = dict(model.nodes), outputs, {*inputs, *fixed}
        # Judged on the whole file, so that a tensor has the same value wherever the graph is cut.
        self.onednn = any(map(_needs_onednn, model.nodes.values()))
        self.ports, self._origin = walk(self._nodes, outputs, self._given), origins(model.nodes)
        variables = model.variables([node.name for node in self._computed(self.ports) if node.op in VARIABLES])
        self._known = {Port(name): array for name, array in variables.items()} | dict(fixed)
        self._settle_choices()
        self._refuse_unsupported()
        self._refuse_cycles()
        self._refuse_writes()

    def _computed(self, ports: Iterable[Port]) -> list[Node]:
        return [self._nodes[name] for name in dict.fromkeys(port.node for port in ports if port not in self._given)]

    def _settle_choices(self) -> None:
        choices = [node for node in self._computed(self.ports) if node.branches]
        if not choices:
            return
        ports = walk(self._nodes, [node.inputs[0] for node in choices], self._given)

        def settle() -> int:
            values = self._evaluate(ports, {}, None, {})
            for node in choices:
                selector = values[node.inputs[0]]
                if isinstance(selector, Tensor) and (taken := _branch_taken(node, selector)) is not None:
                    group = self._nodes[node.branches[taken]]
                    self._nodes[node.name] = group._replace(name=node.name, controls=group.controls + node.controls)
            return 0

        program.trace(settle, [])
        self.ports = walk(self._nodes, self._outputs, self._given)

    def _refuse_unsupported(self) -> None:
        """Those in a branch wait for the trace, where shapes may yet rule it out."""
        nodes = self._computed(walk(self._nodes, self._outputs, self._given, branches=False))
        for node in nodes:
            if node.problem:
                raise UnsupportedError(f"node {node.name!r}: {node.problem}")
        if missing := [node for node in nodes if not is_supported(node)]:
            example = {node.op: node.name for node in reversed(missing)}
            counts = sorted(Counter(node.op for node in missing).items())
            lines = [f"\n  {op}: {count} node{'s' * (count > 1)}, such as {example[op]!r}" for op, count in counts]
            raise UnsupportedError(
                f"the graph uses ops that opkiln does not support:{''.join(lines)}\n"
                "To leave such a node out, name a tensor after it as an input, or one before it as an output."
            )

    def _refuse_cycles(self) -> None:
        done = set(self._given)
        for port in self.ports:
            if port not in done and (later := set(self._nodes[port.node].sources(port.output)) - done):
                raise InvalidValueError(f"the graph has a cycle through {port.node!r} and {min(later).node!r}")
            done.add(port)

    def _refuse_writes(self) -> None:
        """A variable is a constant here, so a graph that changes one would be right at the first call at most."""
        # Freezing leaves a constant or a placeholder in a variable's place, and may leave the nodes that write to it.
        read = {node.name for node in self._computed(self.ports) if node.op in (*VARIABLES, *CONSTANTS, *PLACEHOLDERS)}
        for node in self._ancestors():
            writes = node.op.removeprefix("Resource").startswith(_WRITING) and not is_supported(node)
            # A loop's body is not looked into.
            handles = [port for port in node.inputs if node.op == "While" and self._is_variable(port)]
            targets = node.inputs[:1] if writes and not node.problem else handles
            for variable in read.intersection(self._origin(port).node for port in targets):
                raise UnsupportedError(
                    f"node {node.name!r} changes variable {variable!r}, but a module keeps no state; "
                    "export a function that takes the old value as an input and returns the new one"
                )

    def _is_variable(self, port: Port) -> bool:
        node = self._nodes.get(self._origin(port).node)
        return node is not None and node.op in VARIABLES

    def _ancestors(self, keeps: Callable[[Node], bool] = lambda node: True) -> list[Node]:
        """The nodes that TensorFlow would run, control inputs included, back to those that are fed or not kept."""
        fed = {port.node for port in self._given} - {node.name for node in self._computed(self.ports)}
        nodes = {name: node for name, node in self._nodes.items() if name not in fed and keeps(node)}
        return ancestors(nodes, [port.node for port in self._outputs])

    def trace(self, inputs: Mapping[Port, Tensor], observe: Observer | None) -> list[Tensor]:
        found: dict[str, _Conditions] = {}
        values = self._evaluate(self.ports, inputs, observe, found)
        results = _succeeded([values[port] for port in self._outputs])
        self._add_checks(values, found)
        return results

    def _add_checks(self, values: dict[Port, Tensor | Error], found: dict[str, _Conditions]) -> None:
        """Those of the nodes computed so far, and of the asserts before them whose conditions can be computed."""
        order = self._ancestors(is_supported)
        asserts = [node for node in order if node.op in _ASSERTS and node.inputs]
        if not asserts and not any(map(any, found.values())):
            return
        wanted = [Port(node.name) for node in asserts] + [node.inputs[0] for node in order if node.branches]
        ports = postorder(wanted, lambda port: () if port in values else self._sources(port))
        values = self._evaluate([port for port in ports if port.node in self._nodes], values, None, found)

        def selector_of(node: Node) -> Tensor | None:
            selector = values.get(node.inputs[0])
            return selector if isinstance(selector, Tensor) and not selector.shape else None

        live = liveness.conditions(order, [port.node for port in self._outputs], selector_of)
        for node in order:
            is_live, conditions = live[node.name], found.get(node.name, _Conditions([], {}))
            # Every branch of a choice at run time is computed, so its sizes have to fit even if it is not taken.
            for condition, message in conditions.sizes.items() if is_live.array is None or is_live.array else ():
                size_rules.add(condition, (f"node {node.name!r}: ", *message))
            for holds, rule, shown in conditions.values:
                if is_live.array is None:
                    holds = hlo.select(is_live, holds, True)
                if is_live.array is None or is_live.array:
                    checks.add(Check(holds, f"node {node.name!r}: {node.op}: {rule}", shown))

    def _sources(self, port: Port) -> tuple[Port, ...]:
        node = self._nodes.get(port.node)
        if node is None or port in self._given:
            return ()
        # The other inputs of an Assert are only what it would print.
        return node.inputs[:1] if node.op == "Assert" else node.sources(port.output)

    def _assertion(self, node: Node, condition: Tensor) -> Check:
        require(condition.dtype.kind == "b", f"the condition must be a bool, got {condition}")
        printed = (self._nodes.get(self._origin(port).node) for port in node.inputs[1:])
        constants = [x.attrs["value"].tensor for x in printed if x and x.op in CONSTANTS and "value" in x.attrs]
        text = b" ".join(words for tensor in constants for words in tensor.string_val).decode(errors="replace")
        return Check(condition, f"the condition is false{': ' * bool(text)}{text[:500]}")

    def _evaluate(
        self,
        ports: Sequence[Port],
        inputs: Mapping[Port, Tensor | Error],
        observe: Observer | None,
        found_checks: dict[str, _Conditions],
    ) -> dict[Port, Tensor | Error]:
        """A node that fails has its error for a value, since it may be in a branch that is not taken."""
        values: dict[Port, Tensor | Error] = {port: hlo.constant(array) for port, array in self._known.items()}
        values.update(inputs)
        results: dict[str, list[Tensor]] = {}
        # A function's constants, shared by all of its calls.
        constants: dict[int, Tensor] = {}
        unknown = InvalidValueError("is known only at run time")

        def outputs_of(node: Node, operands: list[Tensor]) -> list[Tensor]:
            with blame(f"node {node.name!r}"), checks.collecting() as collected, size_rules.collecting() as rules:
                found_checks[node.name] = _Conditions(collected, rules)
                if node.op == "Assert" and operands:
                    collected.append(self._assertion(node, operands[0]))
                    return []
                if node.op not in CONSTANTS:
                    return self._emit(node, operands, observe)
                require("value" in node.attrs, "a constant needs a value")
                if id(value := node.attrs["value"]) not in constants:
                    constants[id(value)] = hlo.constant(graphdef.tensor(value.tensor))
                return [constants[id(value)]]

        for port in (port for port in ports if port not in values):
            node = self._nodes[port.node]
            operands = [values.get(source, unknown) for source in self._sources(port)]
            try:
                if port in self._given or node.op in PLACEHOLDERS:
                    raise InvalidValueError(f"placeholder {node.name!r} has no value: name {str(port)!r} as an input")
                if node.branches:
                    found = [self._choose(node, operands)]
                elif node.forwards and not node.problem:
                    found = _succeeded(operands)
                else:
                    if node.name not in results:
                        results[node.name] = outputs_of(node, _succeeded(operands))
                    found = results[node.name][port.output : port.output + 1]
                require(found, f"node {node.name!r} has no output {port.output}")
                values[port] = found[0]
            except Error as error:
                values[port] = error
        return values

    def _emit(self, node: Node, operands: list[Tensor], observe: Observer | None) -> list[Tensor]:
        if node.op == stablehlo.CALL:
            return stablehlo.call(node, operands)
        if node.problem or (op := OPS.get(_ON_VALUES.get(node.op, node.op))) is None:
            raise UnsupportedError(node.problem or f"opkiln cannot compute {node.op}")
        arguments = {}
        for name, parameter in op.parameters.items():
            if not parameter.is_input and parameter.graph_name in node.attrs:
                with blame(name):
                    arguments[name] = graphdef.attribute(node.attrs[parameter.graph_name])
        if node.op == "ResourceGather":
            operands = [*operands, hlo.constant(arguments.get("batch_dims", 0))]
        arguments |= op.name_inputs(operands)
        try:
            with program.named(node.name):
                results = program.flatten(op.emit(arguments, self.onednn))
        except MemoryError as error:
            raise UnsupportedError(f"its constant result does not fit in memory: {error}") from None
        if observe:
            observe(node.name, op, arguments, results)
        return results

    def _choose(self, node: Node, operands: list[Tensor | Error]) -> Tensor:
        """Where the selector is known only at run time, every branch is computed."""
        (selector,) = _succeeded(operands[:1])
        if (taken := _branch_taken(node, selector)) is not None:
            return _succeeded([operands[1 + taken]])[0]
        problem = next((value for value in operands if isinstance(value, Error)), None)
        if isinstance(problem, _BranchError):
            raise problem.with_traceback(None)
        kinds = list(dict.fromkeys(map(str, operands[1:])))
        if problem or len(kinds) > 1 or selector.shape:
            source = self._origin(node.inputs[0])
            advice = f" (to compile one, pass --input {source}=false or inputs={{{str(source)!r}: False}})"
            cause = problem or (
                f"its condition is {selector}" if selector.shape else f"they give {' and '.join(kinds)}"
            )
            raise _BranchError(
                f"node {node.name!r} chooses at run time, so it needs all of its branches"
                f"{advice * (selector.dtype.kind == 'b')}, but {cause}"
            )
        *branches, result = _succeeded(operands[1:])
        with program.named(node.name):
            for number, branch in enumerate(branches):
                result = hlo.select(hlo.compare(selector, "EQ", hlo.constant(number, selector.dtype)), branch, result)
        return result


def _branch_taken(node: Node, selector: Tensor) -> int | None:
    if selector.array is None or selector.shape:
        return None
    last = len(node.branches) - 1
    return next((number for number in range(last) if selector.array == number), last)


def _succeeded(values: Sequence[Tensor | Error]) -> list[Tensor]:
    for value in values:
        if isinstance(value, Error):
            # Or else an error that passes through many nodes would gather a frame at each.
            raise value.with_traceback(None)
    return [value for value in values if isinstance(value, Tensor)]
