"""Finds the sites of any decoder from its own modules, with no weights.

The model is built from its config and run on stand-ins for its weights. Names only propose
modules: attention and the MLP are those whose outputs sum to what their block adds to the stream.
"""

import json
import re
import sys
from contextlib import ExitStack
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from circuitaudit.engine.libraries.hooked import PROBE_TOKENS
from circuitaudit.engine.libraries.pretrained import auto_class
from circuitaudit.engine.libraries.transformers_backend import (
    TransformersBackend,
    first_tensor,
    is_norm,
    weight_of,
)
from circuitaudit.errors import AuditError
from circuitaudit.models.config import Place, Shape, SurveyedBlock, read_shape

ATTENTION = re.compile(r"attn|attention|mamba|mixer|conv$|temporal_block")
MLP_CLASS = re.compile(r"(MLP|Mlp|MoE|Moe|FeedForward|FFN)(Block|Layer)?$")
NO_SOFTMAX_CLASS = re.compile(r"Linear|Lightning|Delta")
OTHER_SENSES = re.compile(r"vision|visual|audio")
ATTENTION_OUT = ("o_proj", "out_proj", "dense", "c_proj", "attention.out_proj", "Wo")
MLP_OUT = ("down_proj", "dense_4h_to_h", "c_proj", "fc_out", "fc2", "w2")
ROUNDING = 1e-3  # of a whole pass, as a share of its logits
BESIDE = "post_per_layer_input_norm"  # what Gemma 4 adds to the stream after its MLP


class Call(NamedTuple):
    input: Tensor
    output: Tensor
    turn: int  # in the order that modules end


def survey(config: dict[str, Any]) -> Shape:
    kind = config.get("model_type")
    if kind not in transformers.CONFIG_MAPPING:
        raise AuditError(
            f"transformers {transformers.__version__} has no model of type {kind}, and code in a "
            "model's repository is never run. Name another model, or upgrade transformers."
        )
    try:
        with torch.random.fork_rng([]), torch.no_grad(), _CheapProducts():
            torch.manual_seed(0)
            return _surveyed(_rehearsal_model(config))
    except AuditError:
        raise
    except Exception as error:  # a model that misfits its config fails in any way
        raise AuditError(
            f"transformers cannot run this model (type {kind}) on text: {error!r:.300}"
        ) from None


def _rehearsal_model(settings: dict[str, Any]) -> Any:
    """Each weight's rows overlap in one short vector, so it takes no memory."""
    settings = {key: value for key, value in settings.items() if key != "quantization_config"}
    with TemporaryDirectory() as folder:  # from a file, AutoConfig reads some keys otherwise
        Path(folder, "config.json").write_text(json.dumps(settings), encoding="utf-8")
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with torch.device("meta"):
        model = auto_class(config).from_config(
            config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
    stand_ins: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight not in stand_ins:  # or else it is tied
                noise = torch.randn(sum(weight.shape) + 1) / 2
                rows = noise.as_strided(weight.shape, (1,) * weight.dim())
                stand_ins[weight] = nn.Parameter(rows, requires_grad=False)
            setattr(module, name, stand_ins[weight])
        for name, buffer in list(module.named_buffers(recurse=False)):
            ones = torch.ones_like(buffer, device="cpu")
            setattr(module, name, ones.tril() if ones.dim() == 4 else ones)  # a causal mask
    return model.eval()


class _CheapProducts(TorchFunctionMode):
    """A product with a stand-in weight scales one input for each output, and so copies nothing."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.embedding:
            return args[1][args[0]]
        is_product = func in (F.linear, Tensor.matmul, Tensor.__matmul__, torch.bmm)
        if not (is_product and args[1].stride()[-2:] == (1, 1) and 1 not in args[1].shape[-2:]):
            return func(*args, **(kwargs or {}))
        weight = args[1].mT if func is F.linear else args[1]
        inputs = (torch.arange(weight.shape[-1]) + 1) % weight.shape[-2]
        return args[0][..., inputs] * weight[..., :1, :]


def _surveyed(model: Any) -> Shape:
    text = model.config.get_text_config()
    # A pure Mamba has no heads, and some classes only compute their number of layers.
    unsaid = {"attention_heads": 1, "n_layers": getattr(text, "num_hidden_layers", None)}
    shape = read_shape(unsaid | text.to_dict())
    path, blocks = next(
        (name, module)
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) == shape.layers
        if not OTHER_SENSES.search(name)
    )
    tokens = torch.arange(1, 1 + PROBE_TOKENS)[None]
    logits = model(tokens, use_cache=False).logits
    other_end = model(tokens.where(tokens <= 3, tokens + 1), use_cache=False).logits
    if not _is_same(other_end[:, :3], logits[:, :3], 1e-6):
        raise AuditError(
            f"this is not a causal language model (type {shape.model_type}): its tokens see later "
            "ones. Name a decoder-only model."
        )
    calls = _calls(model, blocks, tokens)
    if any(calls[block].input.shape != (1, PROBE_TOKENS, shape.width) for block in blocks):
        raise AuditError(f"a model of type {shape.model_type} has no one residual stream.")
    found = [_block(f"{path}.{layer}", each, calls, shape) for layer, each in enumerate(blocks)]
    if not all(block.places for block in found):  # a complement would miss the other layers
        found = [SurveyedBlock(block.path) for block in found]
    shape = replace(shape, blocks=tuple(found), parameters=_weights_in(model))
    backend = TransformersBackend(model, shape)
    sites = [(place.kind, layer) for layer, block in enumerate(found) for place in block.places]
    hooked, _ = backend.forward(tokens, {}, [*sites, *backend.scales], last=PROBE_TOKENS)
    if not _is_same(hooked, logits, ROUNDING):
        raise backend.refusal("hooks that change nothing change its logits")
    return replace(shape, has_cache=backend.caches_rightly)


def _calls(model: Any, blocks: nn.ModuleList, tokens: Tensor) -> dict[nn.Module, Call]:
    calls: dict[nn.Module, Call] = {}
    inputs: dict[nn.Module, Tensor] = {}

    def on_start(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if (value := first_tensor([*args, kwargs.get("hidden_states")])) is not None:
            inputs[module] = value.clone()

    def on_end(module: nn.Module, _: Any, output: Any) -> None:
        if module in inputs and (value := first_tensor(output)) is not None:
            calls[module] = Call(inputs[module], value.clone(), len(calls))

    with ExitStack() as hooks:
        for module in blocks.modules():
            hooks.enter_context(module.register_forward_pre_hook(on_start, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(on_end))
        model(tokens, use_cache=False)
    return calls


def _block(path: str, block: Any, calls: dict[nn.Module, Call], shape: Shape) -> SurveyedBlock:
    """With no places, if no modules' outputs sum to what it adds."""
    modules = {name: module for name, module in block.named_modules() if module in calls}
    ran = {name: calls[module] for name, module in modules.items()}
    children = [name for name in modules if name and "." not in name]
    norms = [name for name in children if is_norm(modules[name])]
    others = [name for name in children if name not in norms and _weights_in(modules[name])]
    mlp = next((name for name in others if MLP_CLASS.search(type(modules[name]).__name__)), "")
    attention = next((name for name in others if name != mlp and ATTENTION.search(name)), "")
    attention_out = _first_in(modules, attention, ATTENTION_OUT) if attention else ""
    mlp_out = _first_in(modules, mlp, MLP_OUT)  # OPT's is in the block itself
    stream = ran[""].input
    factor = float(getattr(block, "residual_multiplier", 1.0))

    def added(name: str) -> Tensor:
        return factor * ran[name].output.reshape(stream.shape) if name else 0 * stream

    def writers(*names: str) -> list[str]:
        fitting = [name for name in (*names, *norms) if name and _is_like(ran[name].output, stream)]
        return fitting if any(names) else [""]

    beside = BESIDE if BESIDE in ran else ""
    gained = ran[""].output / getattr(block, "layer_scalar", 1.0) - added(beside)
    for first, second in product(writers(attention, attention_out), writers(mlp, mlp_out)):
        is_in_order = not ({first, second} <= {*norms}) or ran[first].turn < ran[second].turn
        if is_in_order and _is_same(stream + added(first) + added(second), gained):
            break
    else:
        return SurveyedBlock(path)

    places = {"attention": (first, "output"), "mlp": (second, "output")}
    places["beside"] = (beside, "output")
    is_mixer = bool(attention) and not _has_heads(modules, attention, attention_out, shape)
    if is_mixer and shape.width % shape.heads:  # an edit cuts a mixer's value as it does heads'
        return SurveyedBlock(path)
    places["heads"] = (first, "output") if is_mixer else (attention_out, "input")
    places["pattern"] = ("" if is_mixer else attention, "pattern")

    routed = [name for name, module in modules.items() if hasattr(module, "is_concatenated")]
    experts = routed[0] if routed else ""  # on transformers' common interface for them
    places["experts"] = (experts, "shares")
    places["neurons"] = ("" if experts else mlp_out, "input")
    if reader := mlp or _first_in(modules, "", ("fc1",)):
        read, middle = ran[reader].input, stream + added(first)
        feeding = [name for name in norms if _is_same(ran[name].output, read)]
        is_shared = attention and _is_same(ran[attention].input, read)
        norm = "" if is_shared or not feeding else feeding[0]
        places["mlp_input"] = (reader, "input")
        places["mlp_stream"] = (norm or (reader if _is_same(read, middle) else ""), "input")
        places["mlp_normalized"] = (norm, "normalized")
        if first and _is_same(ran[norm or reader].input, middle):
            places["middle"] = (first, "through")

    count = modules[experts].num_experts if experts else 0
    widths = {"experts": count * shape.width}
    for kind, (name, side) in places.items():
        if name and side == "input":
            widths[kind] = ran[name].input.shape[-1]
    found = [
        Place(kind, name, side, widths.get(kind, shape.width))
        for kind, (name, side) in places.items()
        if name
    ]
    weights = {"heads": attention * is_mixer, "mlp": mlp * bool(experts), "experts": experts}
    counted = tuple((kind, _weights_in(modules[name])) for kind, name in weights.items() if name)
    return SurveyedBlock(path, tuple(found), attention, mlp, is_mixer, count, factor, counted)


def _weights_in(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _has_heads(modules: dict[str, Any], attention: str, out: str, shape: Shape) -> bool:
    module = modules[attention]
    name = type(module).__name__
    if not out or "Attention" not in name or NO_SOFTMAX_CLASS.search(name):
        return False
    width = weight_of(modules[out]).shape[1]
    own = getattr(module, "v_head_dim", None) or getattr(module, "head_dim", shape.head_width)
    return bool(width == shape.heads * own)


def _first_in(modules: dict[str, Any], parent: str, names: tuple[str, ...]) -> str:
    paths = (f"{parent}.{name}".lstrip(".") for name in names)
    return next((path for path in paths if path in modules), "")


def _is_like(value: Tensor, other: Tensor) -> bool:
    return value.numel() == other.numel()


def _is_same(value: Tensor, other: Tensor, tolerance: float = 1e-5) -> bool:
    if not _is_like(value, other):
        return False
    return bool((value.flatten() - other.flatten()).norm() <= tolerance * other.norm())


if __name__ == "__main__":  # planning imports no torch, and so asks another process
    try:
        print(json.dumps(asdict(survey(json.load(sys.stdin)))))
    except AuditError as refusal:
        sys.exit(str(refusal))
