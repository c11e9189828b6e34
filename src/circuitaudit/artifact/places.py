"""The places in a resolved study that name a file or a model."""

from collections.abc import Iterator, Mapping
from typing import Any

Section = dict[str, Any]


def _subjects(study: Mapping[str, Any]) -> Iterator[Section]:
    for claim in study["claims"].values():
        yield from (claim, *claim["replicas"]["seeds"], *claim["replicas"]["checkpoints"])


def file_places(study: Mapping[str, Any]) -> Iterator[tuple[Any, Any]]:
    """Each file's container, and its key or index there."""
    circuits = [subject["circuit"] for subject in _subjects(study) if subject["circuit"]]
    yield from ((own, "file") for own in (*study["tasks"].values(), *circuits) if own["file"])
    yield from ((direction, "file") for direction in study.get("directions", {}).values())
    for claim in study["claims"].values():
        yield from ((claim["corpus"], index) for index in range(len(claim["corpus"])))


def local_dictionaries(study: Mapping[str, Any]) -> list[Section]:
    """Those whose `source` is a file or a folder. One on the hub is pinned, not copied."""
    dictionaries = study.get("dictionaries", {}).values()
    return [dictionary for dictionary in dictionaries if isinstance(dictionary["source"], str)]


def named_models(study: Mapping[str, Any]) -> Iterator[Section]:
    """A hub model has a revision, and a folder has none. An adapter comes before its base."""
    for subject in _subjects(study):
        models = (subject["model"], subject["model"].get("base"))
        yield from (model for model in models if model and model["name"])
