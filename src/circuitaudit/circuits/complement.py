"""What is ablated when a circuit runs alone: the rest of each basis of the kinds that it names."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from circuitaudit.circuits.bases import Basis, neurons_of
from circuitaudit.models.shape import Shape

if TYPE_CHECKING:
    from circuitaudit.circuits.parts import Circuit

Layers = frozenset[int]


@dataclass(frozen=True)
class Complement:
    """It is settled by the claim's circuit, and then serves smaller and larger ones too."""

    heads: bool = True
    mlps: bool = False
    neurons: bool = False
    bases: tuple[Basis, ...] = ()  # dictionaries and directions
    errors: bool = True  # those of its dictionaries
    intact_below: int = 0
    # Ablating a whole module would ablate the claimed units inside it.
    spared_attention: Layers = frozenset()
    spared_mlps: Layers = frozenset()
    named_mlps: Layers = frozenset()
    named_neurons: Layers = frozenset()

    @classmethod
    def of(cls, circuit: "Circuit", setting: str) -> "Complement":
        if circuit.is_edges:
            return ALL

        def layers_of(kind: str) -> Layers:
            return frozenset(node.layer for node in circuit.nodes if node.kind == kind)

        # Beside other parts, what is orthogonal to a direction everywhere would include them.
        is_alone = circuit.is_of_directions
        bases = [basis for basis in circuit.named_bases if is_alone or not basis.is_everywhere]

        def layers_at(*kinds: str) -> Layers:
            sites = (site for basis in bases for site in basis.sites)
            return frozenset(site.layer for site in sites if site.kind in kinds)

        names_modules = bool(circuit.kinds & {"head", "mlp"}) or not circuit.nodes
        return cls(
            heads=setting != "auto" or names_modules,
            mlps=setting == "all" or (setting == "auto" and circuit.names_an_mlp),
            neurons="neuron" in circuit.kinds,
            bases=tuple(bases),
            intact_below=circuit.intact_below,
            spared_attention=layers_at("heads", "attention") - layers_of("head"),
            spared_mlps=layers_at("neurons", "mlp"),
            named_mlps=layers_of("mlp"),
            named_neurons=layers_of("neuron"),
        )

    @property
    def name(self) -> str:
        """`heads`, or `all` for heads and MLPs; then any further kinds, joined by +."""
        kinds = {basis.kind for basis in self.bases}
        named = {
            "all" if self.mlps else "heads": self.heads,
            "neurons": self.neurons,
            "features": "features" in kinds,
            "directions": "direction" in kinds,
        }
        return "+".join(name for name, is_ablated in named.items() if is_ablated)

    def head_layers(self, shape: Shape) -> list[int]:
        """The layers whose heads are ablated."""
        layers = range(self.intact_below, shape.layers)
        return [layer for layer in layers if self.heads and layer not in self.spared_attention]

    def mlp_layers(self, shape: Shape) -> list[int]:
        """The layers whose MLP is ablated whole."""
        return [
            layer
            for layer in range(self.intact_below, shape.layers)
            if self.mlps or (self.neurons and layer in self.named_mlps)
            if layer not in self.spared_mlps and layer not in self.named_neurons
        ]

    def unit_bases(self, shape: Shape) -> list[Basis]:
        """The neurons, dictionaries and directions whose other units are ablated."""
        treated = {*self.mlp_layers(shape), *(self.spared_mlps - self.named_neurons)}
        layers = [layer for layer in range(shape.layers) if self.neurons and layer not in treated]
        bases = [*(neurons_of(layer, shape) for layer in layers), *self.bases]
        return [basis for basis in bases if basis.layer is None or basis.layer >= self.intact_below]


HEADS = Complement()
ALL = Complement(mlps=True)
