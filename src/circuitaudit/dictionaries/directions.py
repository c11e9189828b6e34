"""Describes a direction or a subspace from its file, and checks it against the model."""

import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from circuitaudit.circuits.bases import Basis, Recipe
from circuitaudit.circuits.sites import TRANSCODER_INPUTS, Site, everywhere
from circuitaudit.dictionaries.described import Described
from circuitaudit.dictionaries.hooks import layer_named, parse_site
from circuitaudit.errors import AuditError, suggest
from circuitaudit.models.shape import Shape
from circuitaudit.models.tensor_files import BARE, load_array, tensor_shapes
from circuitaudit.study import limits
from circuitaudit.study.bases import DirectionSpec
from circuitaudit.study.file_kinds import file_kind

EVERYWHERE = "everywhere"
INDEPENDENCE = 1e-4  # the smallest singular value that rows of length 1 may have


def read_direction(name: str, spec: DirectionSpec, path: Path, shape: Shape) -> Described:
    is_everywhere = spec.site.strip().lower() == EVERYWHERE
    sites = everywhere(shape) if is_everywhere else (parse_site(spec.site, shape),)
    if sites[0].kind in TRANSCODER_INPUTS:
        raise AuditError(f"'{spec.site}' is an MLP's input, which is never ablated.")
    file_kind(path, limits.DIRECTION_FILE_BYTES)
    try:
        key = _tensor_name(list(tensor_shapes(path)), spec, sites)
        rows, is_transposed = _rows(load_array(path, key), sites[0], shape)
        if spec.row is not None and spec.row >= len(rows):
            raise AuditError(f"its rows are 0 to {len(rows) - 1}, so it has no `row: {spec.row}`.")
        chosen = rows if spec.row is None else rows[spec.row, None]
        _check_independent(chosen)
    except AuditError as error:
        raise AuditError(f"{spec.file}: {error}") from None
    layer = None if is_everywhere else layer_named(spec.site)
    basis = Basis(name, "direction", sites, len(chosen), layer)
    recipe = Recipe({"decoder": key}, ("decoder",) if is_transposed else (), spec.row)
    lines = "columns" if is_transposed else "rows"
    what = "one direction" if basis.size == 1 else f"the span of {basis.size} {lines}"
    tensor = "" if key == BARE else f"`{key}` in "
    where = EVERYWHERE if is_everywhere else f"at {basis.hook(shape)}"
    return Described(basis, recipe, path, f"{name}: {what} of {tensor}{spec.file}, {where}.")


def _tensor_name(names: list[str], spec: DirectionSpec, sites: tuple[Site, ...]) -> str:
    if any("parametrizations" in name for name in names):
        raise AuditError(
            "it holds the parameters of an orthogonal matrix, and not the matrix. Save the "
            "matrix itself, such as pyvene's `rotate_layer.weight`."
        )
    if not names:
        raise AuditError("it holds no tensor. Save one vector, or a matrix with one in each row.")
    if spec.key is not None:
        if spec.key not in names:
            mend = "Remove `key`." if names == [BARE] else suggest(spec.key, names[:50])
            raise AuditError(f"it has no tensor `{spec.key}`. {mend}")
        return spec.key
    # A control vector has a direction for the output of each block.
    is_by_block = all(re.fullmatch(r"direction\.[0-9]+", name) for name in names)
    if is_by_block and len(sites) == 1:
        after_block = f"direction.{sites[0].layer - 1}"
        if sites[0].kind == "stream" and after_block in names:
            return after_block
        raise AuditError(
            "none of its directions belongs to that site: direction.L is added at "
            f"blocks.L.hook_resid_post. To use one elsewhere, name it, as in `key: {names[0]}`."
        )
    if len(names) > 1:
        raise AuditError(f"it holds {len(names)} tensors. Name one, as in `key: {names[0]}`.")
    return names[0]


def _rows(
    stored: NDArray[np.float64], site: Site, shape: Shape
) -> tuple[NDArray[np.float64], bool]:
    """With whether the file has them as its columns."""
    width = site.width(shape)
    if sum(size > 1 for size in stored.shape[:-1]) > 1:
        raise AuditError(
            f"it has shape {stored.shape}. Save one vector, or a matrix with one in each row."
        )
    if stored.shape[-1:] == (width,):
        return stored.reshape(-1, width), False
    if stored.ndim == 2 and len(stored) == width:
        return stored.T, True
    raise AuditError(
        f"it has shape {stored.shape}, but {site.hook(shape)} is {width:,} wide in this model. "
        "Name the model and the `site` that it was found in."
    )


def _check_independent(rows: NDArray[np.float64]) -> None:
    if not (rows.size and np.isfinite(rows).all() and rows.any(axis=1).all()):
        raise AuditError("a vector is zero, or holds a NaN or an infinity. Save it again.")
    if len(rows) < rows.shape[1]:
        units = rows / np.linalg.norm(rows, axis=1, keepdims=True)
        if np.linalg.svd(units, compute_uv=False)[-1] > INDEPENDENCE:
            return
    raise AuditError(
        f"its {len(rows)} vectors are not independent, or span the whole site. Save those that "
        "span the subspace, or choose one with `row`."
    )
