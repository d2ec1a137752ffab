"""Tracing the nodes of a graph, or of one step of a loop in it."""

from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from opkiln.dialects.importer import emitting, graphdef, liveness, loops
from opkiln.dialects.importer.emitting import ASSERTS, Observer
from opkiln.dialects.importer.lists import TensorList, Value
from opkiln.dialects.importer.nodes import CONSTANTS, PLACEHOLDERS, STATE, Loop, Node, Nodes, Port, ancestors, postorder
from opkiln.dialects.stablehlo import checks, hlo, program, size_rules
from opkiln.dialects.stablehlo.checks import Check
from opkiln.dialects.stablehlo.tensor import Tensor
from opkiln.errors import Error, InvalidValueError, UnsupportedError, blame, require
from opkiln.signature import Array

# A body may be traced twice for each time that the body around it is.
_DEEPEST_LOOPS = 8


class Plan(NamedTuple):
    nodes: Nodes
    # Those that TensorFlow would run, as far as they are supported.
    runnable: Nodes
    given: Collection[Port]
    known: Mapping[Port, Array]
    origin: Callable[[Port], Port]
    onednn: bool


class _Conditions(NamedTuple):
    """What a node asks of a call, if the node turns out to count."""

    values: list[Check]
    sizes: size_rules.Rules


class _BranchError(UnsupportedError):
    """Later conditionals pass this on as it is."""


class Evaluation:
    """A node that fails has its error for a value, since it may be in a branch that is not taken."""

    def __init__(
        self,
        plan: Plan,
        inputs: Mapping[Port, Value],
        observe: Observer | None,
        around: "Evaluation | None" = None,
        frame: str = "",
    ) -> None:
        self._plan, self._observe = plan, observe
        self._frames: tuple[str, ...] = (*around._frames, frame) if around else (frame,)
        outside: MutableMapping[Port, Value | Error] = (
            around._values if around else {port: hlo.constant(array) for port, array in plan.known.items()}
        )
        self._values: MutableMapping[Port, Value | Error] = ChainMap(dict(inputs), outside)
        self._results: dict[str, Mapping[int, Value]] = {}
        self._found: dict[str, _Conditions] = {}
        self._roots: list[str] = []
        # A function's constants, shared by all of its calls.
        self._constants: dict[int, Tensor] = around._constants if around else {}

    def values(self, ports: Sequence[Port]) -> list[Value]:
        self._roots += [port.node for port in ports]
        self._compute(ports, lambda node: node.frame in self._frames)
        return _succeeded([self._value(port) for port in ports])

    def tensors(self, ports: Sequence[Port]) -> list[Tensor]:
        return emitting.tensors(self.values(ports), "a result")

    def constants(self, ports: Sequence[Port]) -> list[Value | Error]:
        """What can be told of these without running a loop, even if they are inside one."""
        self._compute(ports, lambda node: node.loop is None)
        return [self._value(port) for port in ports]

    def _value(self, port: Port) -> Value | Error:
        if port in self._values:
            return self._values[port]
        node = self._plan.nodes.get(port.node)
        return InvalidValueError(
            f"{str(port)!r} is inside a loop" if node and node.frame else "is known only at run time"
        )

    def _sources(self, port: Port) -> tuple[Port, ...]:
        node = self._plan.nodes.get(port.node)
        if node is None or port in self._plan.given or port in self._values:
            return ()
        # The other inputs of an Assert are only what it would print.
        return node.inputs[:1] if node.op == "Assert" else node.sources(port.output)

    def _compute(self, ports: Sequence[Port], is_own: Callable[[Node], bool]) -> None:
        for port in postorder(ports, self._sources):
            node = self._plan.nodes.get(port.node)
            if node and port not in self._values and is_own(node):
                try:
                    self._values[port] = self._output(node, port)
                except Error as error:
                    self._values[port] = error

    def _output(self, node: Node, port: Port) -> Value:
        if port in self._plan.given or node.op in PLACEHOLDERS:
            raise InvalidValueError(f"placeholder {node.name!r} has no value: name {str(port)!r} as an input")
        require(node.op != STATE, f"loop variable {node.name!r} has no value here")
        operands = [self._value(source) for source in self._sources(port)]
        if node.branches:
            return self._choose(node, operands)
        if node.passes_on(port.output) and not node.problem:
            require(operands, f"node {node.name!r} has no output {port.output}")
            return _succeeded(operands)[0]
        if node.name not in self._results and node.loop:
            self._results[node.name] = self._loop(node, node.loop, _succeeded(operands[: len(node.loop.states)]))
        elif node.name not in self._results:
            self._results[node.name] = dict(enumerate(self._emit(node, _succeeded(operands))))
        require(port.output in self._results[node.name], f"node {node.name!r} has no output {port.output}")
        return self._results[node.name][port.output]

    def _emit(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        with blame(f"node {node.name!r}"), checks.collecting() as collected, size_rules.collecting() as rules:
            self._found[node.name] = _Conditions(collected, rules)
            if node.op == "Assert" and operands:
                printed = [self._plan.nodes.get(self._plan.origin(port).node) for port in node.inputs[1:]]
                collected.append(emitting.assertion(emitting.tensors(operands, "the condition")[0], printed))
                return []
            if node.op not in CONSTANTS:
                return emitting.emit(node, operands, self._plan.onednn, self._observe)
            require("value" in node.attrs, "a constant needs a value")
            if id(value := node.attrs["value"]) not in self._constants:
                self._constants[id(value)] = hlo.constant(graphdef.tensor(value.tensor))
            return [self._constants[id(value)]]

    def _loop(self, node: Node, loop: Loop, initial: list[Value]) -> dict[int, Value]:
        if len(self._frames) > _DEEPEST_LOOPS:
            raise UnsupportedError(f"node {node.name!r} is inside {_DEEPEST_LOOPS} other loops, which is the limit")
        # All branches are computed, and a loop in one that is not taken might never end.
        is_live = self._liveness(self._order(self._roots), self._roots).get(node.name, liveness.ALWAYS)
        states, following = list(loop.states.values()), [Port(loop.step, k) for k in loop.states]

        def inside(state: list[Value], observe: Observer | None = None) -> Evaluation:
            return Evaluation(self._plan, dict(zip(map(Port, states), state, strict=True)), observe, self, node.name)

        def condition(state: list[Value]) -> Tensor:
            return liveness.both(is_live, loops.as_flag(inside(state).values([loop.condition])[0]))

        def check_condition(state: list[Value], is_run: Tensor) -> None:
            """A `while` can give no verdict from its condition, so that is also computed where one can."""
            (part := inside(state)).values([loop.condition])
            part.add_checks([loop.condition], is_run, is_looped=True)

        def step(state: list[Value], observe: Observer | None) -> list[Value]:
            after = (part := inside(state, observe)).values(following)
            part.add_checks([Port(loop.step), *following], is_looped=True)
            return after

        with size_rules.collecting() as rules:
            self._found[node.name] = _Conditions([], rules)
            check_condition(initial, is_live)
            final, draft = (partial(step, observe=observe) for observe in (self._observe, None))
            results = loops.emit(
                states, initial, condition, final, draft, partial(check_condition, is_run=liveness.ALWAYS)
            )
        return dict(zip(loop.states, results, strict=True))

    def _order(self, roots: Sequence[str]) -> list[Node]:
        outer = self._frames[:-1]
        own = {
            name: node for name, node in self._plan.runnable.items() if node.frame not in outer or name in self._found
        }
        return ancestors(own, roots)

    def _liveness(self, order: Sequence[Node], roots: Sequence[str]) -> dict[str, Tensor]:
        def selector_of(node: Node) -> Tensor | None:
            selector = self._values.get(node.inputs[0])
            return selector if isinstance(selector, Tensor) and not selector.shape else None

        return liveness.conditions(order, roots, selector_of)

    def add_checks(self, ports: Sequence[Port], is_run: Tensor = liveness.ALWAYS, is_looped: bool = False) -> None:
        """Those of the nodes computed so far, and of the asserts before `ports` whose conditions can be computed."""
        roots = [port.node for port in ports]
        order, frame = self._order(roots), self._frames[-1]
        asserts = [node for node in order if node.op in ASSERTS and node.inputs]
        if not asserts and not any(map(any, self._found.values())):
            return
        wanted = [port for node in asserts if (port := self._holder(node))]
        wanted += [node.inputs[0] for node in order if node.branches and node.frame == frame]
        self._observe, self._roots = None, roots
        self._compute(wanted, lambda node: node.frame in self._frames)
        live = self._liveness(order := self._order(roots), roots)
        for node in (node for node in order if node.name in self._found):
            is_live, conditions = liveness.both(is_run, live[node.name]), self._found[node.name]
            # Every branch of a choice at run time is computed, so its sizes have to fit even if it is not taken.
            for condition, message in conditions.sizes.items() if is_live.array is None or is_live.array else ():
                size_rules.add(condition, (f"node {node.name!r}: ", *message))
            for holds, rule, shown in conditions.values:
                if is_live.array is None:
                    holds = hlo.select(is_live, holds, True)
                elif is_looped and holds.as_sizes() is not None and not _is_true(holds):
                    # It counts only if a step is made.
                    holds = hlo.barrier(holds)
                if is_live.array is None or is_live.array:
                    checks.add(Check(holds, f"node {node.name!r}: {node.op}: {rule}", shown))

    def _holder(self, node: Node) -> Port | None:
        """What to compute here so that a node is run: the node itself, or a loop that it is in."""
        for _ in range(_DEEPEST_LOOPS + 1):
            if node.frame in self._frames:
                return Port(node.name, len(node.inputs) if node.loop else 0)
            node = self._plan.nodes[node.frame]
        return None

    def _choose(self, node: Node, operands: list[Value | Error]) -> Value:
        """Where the selector is known only at run time, every branch is computed."""
        (selector,) = emitting.tensors(_succeeded(operands[:1]), f"the condition of node {node.name!r}")
        if (taken := branch_taken(node, selector)) is not None:
            return _succeeded([operands[1 + taken]])[0]
        problem = next((value for value in operands if isinstance(value, Error)), None)
        if isinstance(problem, _BranchError):
            raise problem.with_traceback(None)
        lists = [x for x in operands if isinstance(x, TensorList)]
        if not problem and len(lists) == len(node.branches):
            shape = next((x.stacked().shape[1:] for x in lists if not x.is_blank), None)
            if shape is None and len(set(map(str, lists))) == 1:
                return lists[0]
            rows = self._choose(node, [selector, *(x.expecting(shape).stacked() for x in lists)])
            return replace(lists[0], items=emitting.tensors([rows], "a list's elements")[0])
        kinds = list(dict.fromkeys(map(str, operands[1:])))
        if problem or len(kinds) > 1 or selector.shape:
            source = self._plan.origin(node.inputs[0])
            advice = f" (to compile one, pass --input {source}=false or inputs={{{str(source)!r}: False}})"
            cause = problem or (
                f"its condition is {selector}" if selector.shape else f"they give {' and '.join(kinds)}"
            )
            raise _BranchError(
                f"node {node.name!r} chooses at run time, so it needs all of its branches"
                f"{advice * (selector.dtype.kind == 'b' and not node.frame)}, but {cause}"
            )
        *branches, result = emitting.tensors(_succeeded(operands[1:]), "a branch's result")
        with program.named(node.name):
            for number, branch in enumerate(branches):
                result = hlo.select(hlo.compare(selector, "EQ", hlo.constant(number, selector.dtype)), branch, result)
        return result


def _is_true(holds: Tensor) -> bool:
    return holds.array is not None and bool(holds.array.all())


def branch_taken(node: Node, selector: Tensor) -> int | None:
    if selector.array is None or selector.shape:
        return None
    last = len(node.branches) - 1
    return next((number for number in range(last) if selector.array == number), last)


def _succeeded(values: Sequence[Value | Error]) -> list[Value]:
    for value in values:
        if isinstance(value, Error):
            # Or else an error that passes through many nodes would gather a frame at each.
            raise value.with_traceback(None)
    return [value for value in values if not isinstance(value, Error)]
