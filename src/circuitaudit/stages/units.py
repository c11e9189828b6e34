"""What a job needs in order to edit neurons, features and directions."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from circuitaudit.circuits.bases import Basis, Recipe
from circuitaudit.circuits.sites import Site
from circuitaudit.errors import AuditError
from circuitaudit.models.shape import Shape
from circuitaudit.stages.stage import NotInKey, Record

if TYPE_CHECKING:
    from circuitaudit.engine.coders import Coder

_LOADED: dict[tuple[str, str], "Coder"] = {}  # a worker keeps those of its last job


def stamp_of(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns


class StoredBasis(Record):
    """A dictionary or a direction, and its file."""

    basis: Basis
    recipe: Recipe
    digest: str
    file: Annotated[str, NotInKey]
    stamp: Annotated[tuple[int, int], NotInKey]  # when it was digested

    def load(self, device: str) -> "Coder":
        from circuitaudit.engine.coders import Dictionary, build_coder
        from circuitaudit.models.tensor_files import load_tensors

        coder = build_coder(self.basis, self.recipe, load_tensors(Path(self.file)), device)
        if isinstance(coder, Dictionary) and not coder.is_finite:
            raise AuditError(f"{self.file} holds a NaN or an infinity. Save it again.")
        return coder


class Units(Record):
    """The bases, other than heads and MLPs, that circuits on some prompts may name."""

    neurons: bool = False
    bases: list[StoredBasis] = []

    def __bool__(self) -> bool:
        return self.neurons or bool(self.bases)

    def dictionaries(self) -> "Units":
        return Units(bases=[stored for stored in self.bases if stored.basis.kind == "features"])

    def sites(self, shape: Shape) -> list[Site]:
        """Those whose vectors must be cached."""
        sites = {Site("neurons", layer) for layer in range(shape.layers) if self.neurons}
        for basis in (stored.basis for stored in self.bases):
            sites.update(basis.sites, [basis.reads] if basis.reads else [])
        return sorted(sites)

    def check_unchanged(self) -> None:
        for stored in self.bases:
            file = Path(stored.file)
            if not file.is_file() or stamp_of(file) != stored.stamp:
                raise AuditError(f"{file} changed during the run. Run the same command again.")

    def coders(self, device: str) -> dict[str, "Coder"]:
        self.check_unchanged()
        wanted = {(stored.model_dump_json(), device): stored for stored in self.bases}
        for key in _LOADED.keys() - wanted.keys():
            del _LOADED[key]
        for key in wanted.keys() - _LOADED.keys():
            _LOADED[key] = wanted[key].load(device)
        return {stored.basis.name: _LOADED[key] for key, stored in wanted.items()}
