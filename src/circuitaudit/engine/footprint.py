"""The limits that the engine keeps to, and the bytes that it then holds. It imports no torch."""

from circuitaudit.models.config import Shape
from circuitaudit.models.folder import SMALL_MODEL_BYTES, WIDEST_PACKED, WeightSizes

LANES = 2  # batches that run side by side
INTACT_BYTES = 2**29  # of the intact run that is kept
UNEMBED_ROWS = 128  # a lane holds full logits for this many tokens at a time
CACHED_BATCHES = 8  # a lane's key-value caches hold this many times `batch_tokens`
STEP_COPIES = 6  # float32 vectors of the widest layer that one step holds for each token


def number_bytes(dtype: str) -> int:
    return 4 if dtype == "float32" else 2


def cache_bytes_per_token(shape: Shape, dtype: str) -> int:
    """For a prompt and its counterfactual together."""
    values = shape.layers * (shape.heads * shape.head_width + shape.width)
    return 2 * (values * number_bytes(dtype) + 4 * shape.width)


def intact_bytes_per_token(shape: Shape) -> int:
    key_heads = shape.heads // shape.heads_per_key
    return 4 * shape.layers * (shape.width + 2 * key_heads * shape.head_width)


def working_bytes(shape: Shape, dtype: str, tokens: int, batch: int, is_library: bool) -> int:
    """A shard's cache and its means, the intact run, and what one batch holds in passing."""
    cache = (tokens + batch) * cache_bytes_per_token(shape, dtype)
    intact = min(tokens * intact_bytes_per_token(shape), INTACT_BYTES)
    step = 4 * batch * STEP_COPIES * shape.mlp_width
    unembedded = batch if is_library else min(batch, LANES * UNEMBED_ROWS)
    return cache + intact + max(step, 3 * 4 * shape.vocabulary * unembedded)


def key_value_bytes(shape: Shape, tokens: int, batch_tokens: int, has_edges: bool) -> int:
    """Of a job that caches so many tokens in all. An edit of edges gives each head its own."""
    heads = shape.heads if has_edges else shape.heads // shape.heads_per_key
    held = min(tokens, LANES * CACHED_BATCHES * batch_tokens)
    return held * shape.layers * 2 * heads * shape.head_width * number_bytes("float32")


def edge_bytes(shape: Shape, dtype: str, batch: int) -> int:
    """Every source's output on a batch, and each head's own slice of the weights."""
    outputs = 4 * batch * shape.width * shape.layers * (shape.heads + 1)
    return outputs + shape.layers * shape.heads * shape.head_weights * number_bytes(dtype)


def copied_bytes(shape: Shape, sizes: WeightSizes, dtype: str, is_library: bool) -> int:
    """Further copies of the weights, in the host's memory."""
    weights = sizes.count * number_bytes(dtype)
    packed = weights if shape.width <= WIDEST_PACKED else 0
    if sizes.file_bytes <= SMALL_MODEL_BYTES:
        return sizes.file_bytes + packed
    if is_library and abs(sizes.file_bytes - weights) > weights // 10:
        return sizes.file_bytes  # transformers maps the files while it converts them
    largest_tensor = shape.vocabulary * shape.width * sizes.file_bytes // sizes.count
    return packed + largest_tensor
