"""Finds the circuit in a document: the lists and maps of a JSON, YAML or Python file.

A map's entries are its sections. Each is read as parts, or left with a note, or refused. What
might be parts of the circuit is never left, and what might be something else is never read.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from circuitaudit.circuits import by_layer, notation, score_maps, tables, typed_lists, values
from circuitaudit.circuits.selection import Entry, Listing
from circuitaudit.errors import AuditError, Problems, suggest
from circuitaudit.models.shape import Shape
from circuitaudit.wording import listed

DEPTH = 8
# Keys that claim to list all of the circuit, or all of its heads. They name no role.
WHOLE_KEYS = ("heads", "attention heads", "attn heads", "nodes", "edges", "circuit", "parts")
MLP_KEYS = ("mlps", "mlp", "mlp layers")
NEURON_KEYS = ("neurons", "mlp neurons")
LIST_KEYS = (*WHOLE_KEYS, *MLP_KEYS, *NEURON_KEYS, "features")
PART_WORDS = {"head", "mlp", "node", "edge", "circuit", "component"}
PART_WORDS |= {"neuron", "feature", "latent", "direction", "sae"}
MEASURE_WORDS = {"score", "effect", "weight", "importance", "attribution", "loss", "accuracy"}
MEASURE_WORDS |= {"metric", "threshold", "faithfulness", "diff", "kl", "std"}
MEASURE_WORDS |= {"version", "seed", "shape", "n", "num"}
OUTSIDER_WORDS = {"random", "control", "baseline", "complement"}
OUTSIDER_WORDS |= {"excluded", "removed", "pruned", "ablated", "unused"}


@dataclass(frozen=True)
class DocumentReader:
    shape: Shape
    score: str | None = None  # the column to rank by
    depth: int = 0

    def read(self, document: object) -> Listing:
        if isinstance(document, AuditError):
            raise document
        if self.depth > DEPTH:
            raise AuditError("nested too deeply. Is this the right file?")
        if not isinstance(document, list | dict):
            raise AuditError("expected a list, such as [a9.h6, m8] or [], or a map of such lists.")
        if not document:
            return Listing()
        if isinstance(document, list):
            return self._read_list(document)
        if by_layer.is_by_layer(document):
            return by_layer.read_by_layer(document, self.shape)
        if _is_score_map(document):
            return score_maps.read_score_map(document, self.shape)
        return self._read_sections(document)

    def read_chosen(self, sections: Mapping[str, Any]) -> Listing:
        """Reads sections that the study names, so that none needs to be judged."""
        problems = Problems()
        listings = {}
        for key, value in sections.items():
            with problems.at(key):
                listings[key] = self._read_section(key, value)
        problems.raise_any()
        return _joined(listings, unread=[])

    def _read_list(self, items: list[Any]) -> Listing:
        if all(isinstance(item, dict) for item in items):
            rows = {f"entry {number}": item for number, item in enumerate(items, 1)}
            return tables.read_rows(rows, self.score)
        if by_layer.is_matrix(items, self.shape):
            return by_layer.read_matrix(items, self.shape)
        return typed_lists.read_list(items)

    def _read_section(self, key: str, value: object) -> Listing:
        is_numbered = isinstance(value, dict) and by_layer.is_by_layer(value)
        is_of_units = bool(_words(key) & {"neuron", "feature", "latent", "sae"})
        if is_of_units and (is_numbered or _is_pairs(value)):
            if _title(key) not in NEURON_KEYS:
                raise AuditError(
                    "these numbers do not say whose units they are. Write a feature as "
                    "NAME.f123, with its dictionary's name, and a neuron as m8.n123."
                )
            value = _neuron_names(value)
        if _title(key) in MLP_KEYS and isinstance(value, list):
            value = [f"m{item.strip()}" if values.is_whole(item) else item for item in value]
        return replace(self, depth=self.depth + 1).read(value)

    def _read_sections(self, document: Mapping[str, Any]) -> Listing:
        if isinstance(document.get("cfg"), dict) and "n_layers" in document["cfg"]:
            score_maps.check_architecture(document["cfg"], self.shape)
        has_main_list = any(_title(key) in LIST_KEYS for key in document)
        problems = Problems()
        listings = {}
        unread = []
        for key, value in document.items():
            if _is_aside(key, value, has_main_list):
                unread.append(key)
                continue
            try:
                listings[key] = self._read_section(key, value)
            except AuditError as error:
                if _may_hold_parts(key, value):
                    for problem in error.problems:
                        problems.add(key, problem)
                else:
                    unread.append(key)
        if problems.found and listings:
            problems.add("", f"To read only some keys, name them, as in {_example(listings)}.")
        problems.raise_any()
        if not listings:
            raise AuditError(
                f"none of its keys ({_quoted(unread)}) holds a list of parts. {notation.SPELLINGS}"
            )
        _refuse_rivals(document, listings)
        return _joined(listings, unread)


def choose_sections(document: object, paths: Sequence[str]) -> dict[str, Any]:
    """The values at the keys that a study names. `a/b` is the key b inside a."""
    chosen = {}
    for path in paths:
        value = document
        is_own_key = isinstance(document, dict) and path in document
        for key in [path] if is_own_key else path.split("/"):
            if not isinstance(value, dict):
                raise AuditError(f"it has no key `{key}`. Remove `sections`.")
            if key not in value:
                raise AuditError(f"it has no key `{key}`. {suggest(key, list(value)[:50])}")
            value = value[key]
        chosen[key if key not in chosen else path] = value
    return chosen


def _neuron_names(value: Any) -> list[object]:
    """From each layer's neurons, or from pairs of layer and neuron with or without a score."""
    if isinstance(value, dict):
        if any(len(set(row)) < len(row) for row in value.values()):
            raise AuditError("a layer lists a number twice. List each neuron's number once.")
        value = [[re.sub(r"\D", "", key), unit] for key, row in value.items() for unit in row]
    names: list[object] = []
    for item in value:
        match item:
            case [layer, unit] if values.is_whole(layer):
                names.append(f"m{layer}.n{unit}")
            case [layer, unit, score] if values.is_whole(layer) and not values.is_whole(score):
                names.append([f"m{layer}.n{unit}", score])
            case [layer, *_] if values.is_whole(layer):
                raise AuditError(f"{item!r:.60} is not a layer and a neuron. Write it as m8.n123.")
            case _:
                names.append(item)
    return names


def _title(key: str) -> str:
    return " ".join(values.words(key))


def _words(key: str) -> set[str]:
    """With each plural as its singular too."""
    words = values.words(key)
    return {*words, *(word.removesuffix("s") for word in words)}


def _quoted(keys: Sequence[str]) -> str:
    shown = [f"`{key:.60}`" for key in keys[:12]]
    return listed([*shown, f"{len(keys) - 12:,} more"] if keys[12:] else shown)


def _example(listings: Mapping[str, Listing]) -> str:
    return f"`circuit: {{file: FILE, sections: [{next(iter(listings))}]}}`"


def _is_score_map(document: Mapping[str, Any]) -> bool:
    """Most keys are enough, so that a misspelt name is refused by name."""
    keys = list(document)[:100]
    named = sum(notation.is_part(key) or notation.is_model_end(key) or "->" in key for key in keys)
    return 2 * named >= len(keys)


def _is_pairs(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(item, list) for item in value)


def _is_numbers(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(map(values.is_number, value))


def _is_aside(key: str, value: object, has_main_list: bool) -> bool:
    """Whether an entry is plainly something else than parts: a setting, a result or a remark."""
    if _title(key) in (*LIST_KEYS, "head"):
        return False
    is_measure = bool(_words(key) & MEASURE_WORDS)
    if isinstance(value, list | dict | AuditError):
        # Scores by name are a circuit's own only when nothing else lists it.
        return key == "cfg" or (is_measure and (has_main_list or _is_numbers(value)))
    if values.is_number(value):
        return has_main_list or is_measure or not notation.is_part(value)
    return not notation.is_part(value)


def _may_hold_parts(key: str, value: object, depth: int = 0) -> bool:
    """Whether a section that cannot be read must be refused, and not just left."""
    if _words(key) & PART_WORDS and not _words(key) & MEASURE_WORDS:
        return True
    if isinstance(value, list):
        return any(map(notation.is_part, notation.rejoin_pairs(value)))
    if isinstance(value, dict) and depth < DEPTH:
        return any(
            notation.is_part(inner_key) or _may_hold_parts(inner_key, inner, depth + 1)
            for inner_key, inner in value.items()
            if isinstance(inner, list | dict) or notation.is_part(inner_key)
        )
    return isinstance(value, AuditError) or notation.is_part(value)


def _refuse_rivals(document: Mapping[str, Any], listings: Mapping[str, Listing]) -> None:
    """Refuses a section that reads as parts, but may not belong to the circuit."""
    filled = {key: listing for key, listing in listings.items() if listing.entries}
    whole = {key: listing for key, listing in filled.items() if _title(key) in WHOLE_KEYS}
    named = {entry.part for listing in whole.values() for entry in listing.entries}
    has_pairs = any(_is_pairs(document[key]) for key in filled)
    rivals = []
    for key, listing in filled.items():
        if _title(key) in LIST_KEYS:
            continue
        is_within = all(entry.part in named for entry in listing.entries)
        is_doubtful = (
            bool(whole)
            or "circuit" in _words(key)
            or bool(_words(key) & OUTSIDER_WORDS)
            or any(entry.role for entry in listing.entries)
            or (has_pairs and _is_numbers(document[key]))
        )
        if is_doubtful and not is_within:
            rivals.append(key)
    if rivals and len(filled) > 1:
        others = {key: listing for key, listing in filled.items() if key not in rivals}
        raise AuditError(
            f"it is not clear whether {_quoted(rivals)} is part of the circuit. Name the keys that "
            f"are, as in `circuit: {{file: FILE, sections: [{', '.join(others or rivals[:1])}]}}`."
        )


def _joined(listings: Mapping[str, Listing], unread: Sequence[str]) -> Listing:
    entries: list[Entry] = []
    notes = [f"The parts are those under {_quoted(list(listings))}."]
    for key, listing in listings.items():
        is_role = _title(key) not in LIST_KEYS and not _words(key) & MEASURE_WORDS
        is_role = is_role and not (len(listings) == 1 and "circuit" in _words(key))
        role = key if is_role else ""
        entries += [entry._replace(role=entry.role or role) for entry in listing.entries]
        notes += listing.notes
    if unread:
        notes.append(f"Not read: {_quoted(unread)}.")
    marked = {entry.part for entry in entries if entry.marked}
    for key, listing in listings.items():
        is_unselected = not any(entry.marked or entry.part in marked for entry in listing.entries)
        if marked and listing.entries and is_unselected:
            raise AuditError(
                f"`{key}` scores its parts but selects none, beside lists without scores. List "
                "the circuit's parts in one way."
            )
    return Listing(entries, list(dict.fromkeys(notes)))
