"""Splits a loop into loops that run one after another, such as the layers of a stack.

What lies between two of them is then on no cycle, and runs for many steps at once.
"""

from collections import defaultdict
from collections.abc import Sequence

from ..sizes import typical
from .loop import Loop
from .nodes import Node, ancestors, descendants

Cycle = list[Node]  # states that all depend on each other
Group = list[Cycle]  # cycles that go through the steps together
# A smaller product between two states costs less than the stream that would carry its input.
_LEAST_WEIGHTS = 4096


def cycles_of(loop: Loop) -> list[Cycle]:
    """Each comes after all that it depends on."""
    needs = {
        state: {state, *[n for n in ancestors([new], loop.given) if n in loop.carried]}
        for state, new in loop.carried.items()
    }
    for through in needs:
        for found in needs.values():
            if through in found:
                found |= needs[through]
    cycles = defaultdict(list)
    for state in sorted(needs, key=lambda state: len(needs[state])):
        cycles[frozenset(needs[state])].append(state)
    return [*cycles.values()]


def _gains_from_many_steps(node: Node) -> bool:
    if node.name in ("mm", "addmm"):
        return any(not n.varying and typical(n.numel) >= _LEAST_WEIGHTS for n in node.inputs)
    return node.row.lower is None or node.row.off_cycle_in_torch


def groups_of(loop: Loop) -> list[Group]:
    """Cycles stay together unless there is work between them that gains from many steps."""
    stages: dict[Node, int] = {}
    on_earlier_cycles: set[Node] = set()
    groups: dict[int, Group] = defaultdict(list)
    for cycle in cycles_of(loop):
        needed = ancestors([loop.carried[state] for state in cycle], loop.given)
        own = descendants(needed, cycle)
        between = loop.cycle.intersection(needed) - own - on_earlier_cycles
        stage = max((stages[node] for node in needed if node in stages), default=0)
        stage += any(map(_gains_from_many_steps, between))
        stages |= dict.fromkeys(cycle, stage)
        on_earlier_cycles |= own
        groups[stage].append(cycle)
    return [groups[stage] for stage in sorted(groups)] or [[]]


def _owners(loop: Loop, groups: Sequence[Group]) -> dict[Node, int]:
    """Each node goes to the first loop that needs it, or else to the first that can compute it."""
    states = {state: i for i, group in enumerate(groups) for cycle in group for state in cycle}
    nodes = [node for node in loop.nodes if node.varying or node.op == "total"]
    earliest, users = dict(states), defaultdict(list)
    for node in nodes:
        earliest[node] = max((earliest.get(used, 0) for used in node.inputs), default=0)
    for state, new in loop.carried.items():
        users[new].append(states[state])
    owners = dict(states)
    for node in reversed(nodes):
        # The order of random operators must not depend on what backward keeps.
        is_pinned = node.is_random or not users[node]
        owners[node] = earliest[node] if is_pinned else min(users[node])
        for used in node.inputs:
            users[used].append(owners[node])
    return {node: owners.get(node.source, owner) for node, owner in owners.items()}


def split(loop: Loop, groups: Sequence[Group]) -> list[Loop]:
    if len(groups) == 1:
        return [loop]
    owners, loops = _owners(loop, groups), []
    needed_later = {
        used
        for node, owner in owners.items()
        for used in ([loop.carried[node]] if node in loop.carried else node.inputs)
        if owners.get(used, owner) < owner
    }
    for index in range(len(groups)):
        own = sorted((n for n in owners if owners[n] == index), key=lambda node: node.order)
        streams = [node for node in own if node in loop.streams or node in needed_later]
        results = [node for node in own if node.op == "total"]
        if index == len(groups) - 1:
            streams += [node for node in loop.streams if node not in owners]
            results += loop.results
        loops.append(
            Loop(
                loop.batch,
                loop.device,
                {state: new for state, new in loop.carried.items() if owners[state] == index},
                {*loop.given, *[node for node, owner in owners.items() if owner < index]},
                streams,
                results,
                [node for node in streams if node in loop.hidden or node not in loop.streams],
            )
        )
    return loops
