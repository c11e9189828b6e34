"""The installed versions of the libraries that a number may depend on."""

from functools import cache
from importlib import metadata

PACKAGES = (
    "circuitaudit torch transformers transformer_lens nnsight tokenizers safetensors numpy pandas "
    "pyarrow scipy snakemake"
)


@cache
def package_versions() -> dict[str, str]:
    found = {name: list(metadata.distributions(name=name)) for name in PACKAGES.split()}
    return {name: installed[0].version for name, installed in found.items() if installed}


def versions_of(*packages: str) -> dict[str, str | None]:
    return {name: package_versions().get(name) for name in packages}
