"""The keys of a model, and of the engine that runs it."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from circuitaudit.study.section import Count, Number, Positive, Section

Device = Annotated[str, Field(pattern=r"^(cpu|cuda:\d+)$")]


class ModelSpec(Section):
    """A `name` or a `toy`. A plain text is a name. [Models](../docs/models.md) lists the
    families."""

    name: str | None = None
    """A folder if there is one, and otherwise a hub id. It may be a PEFT adapter."""
    revision: str | None = None
    """A hub branch, tag or commit. Each run resolves it to a commit."""
    base: "ModelSpec | None" = None
    """For an adapter: another base model than the one that it names. Give it where that is a
    quantised copy, or a path on another machine."""
    toy: Literal["induction"] | None = None
    """`induction` is a two-layer model that the workflow trains, saved every 100 steps up to 1000.
    Its task is `periodic`."""
    seed: Count = 0
    """A toy's seed."""
    step: Count | None = None
    """Its training step. It is otherwise read from a name such as `step4000` or
    `checkpoint-4000`."""
    label: str | None = None
    """The name that is shown."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._exactly_one("name", "toy")
        return self._only_with("name", "revision", "base")._only_with("toy", "seed")


class Engine(Section):
    """How the model is run. The last three keys move a number only by rounding."""

    backend: Literal["auto", "incremental", "transformers", "transformer_lens", "nnsight"] = "auto"
    """Or `incremental`, `transformers`, `transformer_lens` or `nnsight`, as
    [Models](../docs/models.md) describes. `auto` takes `transformers`, and says so, where
    `incremental` lacks the model's family, activation or rotary scaling. One that you name refuses
    instead."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    """Or `cpu`, `cuda` or `cuda:N`. `auto` takes a GPU that works and has room for the weights, and
    otherwise the CPU. On Slurm, only `cuda` asks for a GPU."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """Or `bfloat16`, which halves the weights' memory. The residual stream, norms, attention and
    logits stay float32."""
    split_gb: dict[Device, Annotated[Number, Field(gt=0)]] = {}
    """Splits a model that is too large for one device: the GB of weights on each, such as `{cuda:0:
    60, cuda:1: 70, cpu: 100}`. The rest stays on disk. Leave room on the first GPU for the
    activations. The model runs on the `transformers` backend, and cannot be an adapter or
    quantised."""
    cache_gb: Annotated[Number, Field(ge=0)] = 20
    """The most disk for a study's shards of activations. Those past it are computed again when
    needed, with the same numbers. Raising it stores them from then on, except on a task of replies.
    A claim with neurons caches every MLP's, which triples GPT-2's cache. Features are computed when
    needed; their means take 4 bytes for each feature and each position of a mean group."""
    batch_tokens: Positive = 1536
    """The most tokens in a job's memory at once. For replies, the key-value caches hold up to 16
    times as many."""
    shard_tokens: Positive = 4096
    """Tokens for one job."""
    shard_draws: Positive = 100
    """Random circuits for one job."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        """A split decides the backend, and the device that holds the edits."""
        split = value.get("split_gb") if isinstance(value, dict) else None
        if not (split and isinstance(split, dict)):
            return value
        first = min((name for name in split if str(name).startswith("cuda:")), default="cpu")
        decided = {"backend": "transformers", "device": first}
        for key, setting in decided.items():
            if value.get(key, "auto") not in ("auto", setting):
                raise ValueError(f"with this 'split_gb', the {key} is {setting}. Remove '{key}'")
        return value | decided

    @property
    def split_gpus(self) -> list[str]:
        return sorted(self.split_gb.keys() - {"cpu"})
