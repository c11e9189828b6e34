"""How much of the model stays live when a circuit runs alone."""

from collections.abc import Iterable
from functools import cache
from statistics import fmean

from circuitaudit.circuits.complement import Complement
from circuitaudit.circuits.graph import existing_edges
from circuitaudit.circuits.parts import Circuit, Node
from circuitaudit.models.shape import Shape
from circuitaudit.tasks.prompts import Prompt, Prompts
from circuitaudit.wording import listed


def live_share(circuit: Circuit, complement: Complement, shape: Shape, prompts: Prompts) -> float:
    """Of the edges; or of the layers' weights, averaged over the prompts' tokens.

    Ablating features or directions silences no weights, so it does not count here.
    """
    if circuit.is_edges:
        return len(circuit.edges) / int(existing_edges(shape).sum())
    ablatable, kept = _weights(circuit, complement, shape, prompts)
    return 1 - (ablatable - kept) / shape.layer_weights


def covered_share(
    circuit: Circuit, complement: Complement, shape: Shape, prompts: Prompts
) -> float:
    """The circuit's share of what could be ablated, which is 1 if the complement is empty.

    It is the mean of the shares of the weights, of each dictionary and of each direction's site.
    """
    if circuit.is_edges:
        return live_share(circuit, complement, shape, prompts)
    ablatable, kept = _weights(circuit, complement, shape, prompts)
    shares = [kept / ablatable] if ablatable else []
    for basis in complement.unit_bases(shape):
        held = _presence([node for node in circuit.nodes if node.basis == basis.name], prompts)
        if basis.kind == "features":
            shares.append(held / (basis.size + 1))
        elif basis.kind == "direction":
            shares.append(held * basis.size / basis.site.width(shape))
    return fmean(shares) if shares else 1.0


def _weights(
    circuit: Circuit, complement: Complement, shape: Shape, prompts: Prompts
) -> tuple[float, float]:
    """Those that the complement could ablate, and those of them that the circuit keeps."""
    neuron_layers = [
        basis.site.layer for basis in complement.unit_bases(shape) if basis.kind == "neurons"
    ]
    kinds = {  # the layers, the units in a layer, and a layer's weights
        "head": (complement.head_layers(shape), shape.heads, shape.heads * shape.head_weights),
        "mlp": (complement.mlp_layers(shape), 1, shape.mlp_weights),
        "neuron": (neuron_layers, shape.mlp_width, shape.mlp_weights),
    }
    ablatable = 0.0
    kept = 0.0
    for kind, (layers, units, weights) in kinds.items():
        nodes = [node for node in circuit.nodes if node.kind == kind and node.layer in layers]
        ablatable += len(layers) * weights
        kept += _presence(nodes, prompts) * weights / units
    return ablatable, kept


def _presence(nodes: Iterable[Node], prompts: Prompts) -> float:
    """The number of nodes, each counted by the share of the tokens at which it is."""
    tokens = sum(len(row.tokens) for row in prompts.rows)

    @cache
    def share(positions: tuple[str, ...]) -> float:
        return sum(_live_tokens(positions, row) for row in prompts.rows) / tokens

    return sum(share(node.positions) for node in nodes)


def _live_tokens(positions: tuple[str, ...], row: Prompt) -> int:
    places = {**row.positions, "end": len(row.tokens) - 1}
    return len({places[name] for name in positions}) or len(row.tokens)


def describe_complement(circuit: Circuit, complement: Complement, share: float) -> str:
    if circuit.is_edges:
        return f"the other edges ({share:.1%} of all edges stay live)"
    modules = {"heads": complement.heads, "MLPs": complement.mlps, "neurons": complement.neurons}
    kinds = [kind for kind, is_ablated in modules.items() if is_ablated]
    ablated = [f"the other {listed(kinds)}"] if kinds else []
    dictionaries = [basis.name for basis in complement.bases if basis.kind == "features"]
    directions = [basis.name for basis in complement.bases if basis.kind == "direction"]
    if dictionaries:
        names = listed(dictionaries) if len(dictionaries) <= 3 else "its dictionaries"
        ablated.append(f"the other features and errors of {names}")
    if directions:
        ablated.append(f"all that is orthogonal to {listed(directions)}")
    described = listed(ablated)
    if complement.intact_below:
        described += f", from layer {complement.intact_below} up"
    if not kinds:
        return described
    live = {"heads": "with the MLPs, ", "neurons": "with attention, "}.get(listed(kinds), "")
    return f"{described} ({live}{share:.0%} of the layers' weights stay live)"
