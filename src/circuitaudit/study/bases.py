"""The keys of a dictionary and of a direction."""

from typing import Annotated, Any

from pydantic import Field

from circuitaudit.study.section import Count, Section


class HubSource(Section):
    repo: str
    path: str = ""
    revision: str | None = None


class DictionarySpec(Section):
    """The keys beside `source` override the file, or supply what it lacks."""

    source: str | HubSource
    site: str | None = None
    reads: str | None = None  # a transcoder's input
    centred: bool | None = None
    scale: Annotated[float, Field(gt=0)] | None = None
    neuronpedia: Annotated[str, Field(pattern=r"^[\w.-]+/[\w.-]+$")] | None = None

    @classmethod
    def expand(cls, value: Any) -> Any:
        is_source = isinstance(value, str) or (isinstance(value, dict) and "repo" in value)
        return {"source": value} if is_source else value


class DirectionSpec(Section):
    file: str
    site: str
    key: str | None = None  # which of the file's tensors
    row: Count | None = None  # which of that tensor's rows, if not their span
