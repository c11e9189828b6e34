"""Writes the dictionaries in this folder, with the activations that their own libraries give.

The tests need none of those libraries. To write the files again, put sae-lens 6.57.2,
eai-sparsify 1.3.3, dictionary-learning 0.1.0, circuit-tracer 4bb8c0e and gguf 0.19.0 on the path.
No library saves Gemma Scope's files: they are written here, and loaded by two that read them.
"""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import gguf
import numpy as np
import sae_lens
import sparsify
import torch
import yaml
from circuit_tracer.transcoder import single_layer_transcoder as tracer
from circuit_tracer.transcoder.activation_functions import JumpReLU, TopK
from dictionary_learning import dictionary
from dictionary_learning.trainers import batch_top_k, matryoshka_batch_top_k, top_k
from sae_lens.loading import pretrained_sae_loaders as loaders
from sae_lens.saes.sae import SAEMetadata
from safetensors.torch import save_file

HERE = Path(__file__).parent
WIDTH = 32
SIZE = 12
K = 3
CPU = torch.device("cpu")

torch.manual_seed(0)
torch.set_grad_enabled(False)
INPUTS = torch.randn(6, WIDTH) * 2 + 0.5
expected = {"inputs": INPUTS}


def randomised(module):
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            tensor.normal_(0, 0.3)
            if name.endswith("threshold") and "log" not in name:
                tensor.abs_().add_(0.4)
    return module


def folder_for(name):
    (HERE / name).mkdir(parents=True)
    return HERE / name


def keep(name, values, output):
    expected[f"{name}:values"] = values.float().contiguous()
    expected[f"{name}:output"] = output.float().contiguous()


def of_sae_lens():
    hooks = {"hook_name": "blocks.1.hook_resid_pre"}
    cases = {
        "standard": ("StandardSAE", {}),
        "unsubtracted": ("StandardSAE", {"apply_b_dec_to_input": False}),
        "rescaled": ("StandardSAE", {"normalize_activations": "constant_norm_rescale"}),
        "gated": ("GatedSAE", {}),
        "jumprelu": ("JumpReLUSAE", {}),
        "topk": ("TopKSAE", {"k": K}),
        "topk_by_norm": ("TopKSAE", {"k": K, "rescale_acts_by_decoder_norm": True}),
        "layer_norm": ("TopKSAE", {"k": K, "normalize_activations": "layer_norm"}),
        "abstopk": ("AbsTopKSAE", {"k": K}),
        "transcoder": ("Transcoder", {"normalize_activations": "constant_norm_rescale"}),
        "skip_transcoder": ("JumpReLUSkipTranscoder", {}),
    }
    for name, (kind, settings) in cases.items():
        if "Transcoder" in kind:
            hooks = {"hook_name": "blocks.1.mlp.hook_in", "hook_name_out": "blocks.1.hook_mlp_out"}
            settings |= {"d_out": WIDTH, "apply_b_dec_to_input": False}
        config = getattr(sae_lens, f"{kind}Config")
        made = getattr(sae_lens, kind)(
            config(WIDTH, SIZE, metadata=SAEMetadata(**hooks), **settings)
        )
        randomised(made).save_model(folder_for(f"sae_lens/{name}"))
        keep_loaded(f"sae_lens/{name}")

    for name, kind, settings in (
        ("batchtopk", "BatchTopKTrainingSAE", {"k": K}),
        ("jumprelu_training", "JumpReLUTrainingSAE", {}),
    ):
        config = getattr(sae_lens, f"{kind}Config")
        metadata = SAEMetadata(hook_name="blocks.1.hook_resid_pre")
        made = randomised(
            getattr(sae_lens, kind)(config(WIDTH, SIZE, metadata=metadata, **settings))
        )
        made.save_inference_model(folder_for(f"sae_lens/{name}"))
        keep_loaded(f"sae_lens/{name}")
        made.save_model(HERE / "sae_lens" / name)  # the checkpoint must equal its export

    shutil.copytree(HERE / "sae_lens/standard", HERE / "sae_lens/old")
    old = {"hook_point": "blocks.1.hook_resid_pre", "d_in": WIDTH, "d_sae": SIZE}
    old |= {"dtype": "torch.float32", "architecture": "standard", "activation_fn_str": "topk"}
    old |= {"activation_fn_kwargs": {"k": K}, "normalize_activations": False}
    (HERE / "sae_lens/old/cfg.json").write_text(json.dumps(old))
    keep_loaded("sae_lens/old")


def keep_loaded(name):
    loaded = sae_lens.SAE.load_from_disk(HERE / name)
    keep(name, loaded.encode(INPUTS), loaded(INPUTS))


def of_sparsify():
    cases = {
        "h.0": {},
        "h.1": {"activation": "groupmax"},
        "h.1.mlp": {"transcode": True, "skip_connection": True},
    }
    for module, settings in cases.items():
        config = sparsify.SparseCoderConfig(num_latents=SIZE, k=K, **settings)
        randomised(sparsify.SparseCoder(WIDTH, config)).save_to_disk(HERE / "sparsify" / module)
        result = sparsify.SparseCoder.load_from_disk(HERE / "sparsify" / module)(INPUTS)
        values = torch.zeros(len(INPUTS), SIZE).scatter(
            1, result.latent_indices, result.latent_acts
        )
        keep(f"sparsify/{module}", values, result.sae_out)


def of_dictionary_learning():
    for made in (
        dictionary.AutoEncoder(WIDTH, SIZE),
        dictionary.AutoEncoderNew(WIDTH, SIZE),
        dictionary.GatedAutoEncoder(WIDTH, SIZE),
        dictionary.JumpReluAutoEncoder(WIDTH, SIZE),
        top_k.AutoEncoderTopK(WIDTH, SIZE, K),
        batch_top_k.BatchTopKSAE(WIDTH, SIZE, K),
        matryoshka_batch_top_k.MatryoshkaBatchTopKSAE(WIDTH, SIZE, K, [4, 8]),
    ):
        kind = type(made).__name__
        folder = folder_for(f"dictionary_learning/{kind}")
        torch.save(randomised(made).state_dict(), folder / "ae.pt")
        trainer = {"dict_class": kind, "k": K, "layer": 0, "submodule_name": "resid_post_layer_0"}
        (folder / "config.json").write_text(
            json.dumps({"trainer": trainer, "buffer": {"io": "out"}})
        )
        values = made.encode(INPUTS)
        keep(f"dictionary_learning/{kind}", values, made.decode(values))


def of_circuit_tracer():
    thresholds = torch.randn(SIZE)  # some are negative, where a relu would show
    cases = {"relu": torch.relu, "jumprelu": JumpReLU(thresholds), "topk": TopK(8)}
    for name, activation in cases.items():
        made = tracer.SingleLayerTranscoder(
            WIDTH, SIZE, activation, 0, name == "jumprelu", device=CPU, dtype=torch.float32
        )
        for parameter in made.parameters(recurse=False):
            parameter.normal_(0, 0.3)
        folder = folder_for(f"circuit_tracer/{name}")
        made.to_safetensors(str(folder / "layer_0.safetensors"))
        config = {"feature_input_hook": "hook_resid_mid", "feature_output_hook": "hook_mlp_out"}
        config |= {"activation": "topk", "k": 8} if name == "topk" else {}
        (folder / "config.yaml").write_text(
            yaml.safe_dump(config | {"model_kind": "transcoder_set"})
        )
        keep(f"circuit_tracer/{name}/layer_0.safetensors", made.encode(INPUTS), made(INPUTS))


def gemma_tensors():
    shapes = {"W_enc": (WIDTH, SIZE), "W_dec": (SIZE, WIDTH), "b_enc": (SIZE,), "b_dec": (WIDTH,)}
    tensors = {name: torch.randn(shape) * 0.3 for name, shape in shapes.items()}
    return tensors | {"threshold": torch.rand(SIZE) / 2}


def of_gemma_scope():
    repository = "gemma-scope-2b-pt-res"
    for path in ("layer_0/width_16k/average_l0_9", "embedding/width_4k/average_l0_9"):
        file = folder_for(f"{repository}/{path}") / "params.npz"
        np.savez(file, **gemma_tensors())
        sizes = {"d_in": WIDTH, "d_sae": SIZE}
        with patch.object(loaders, "hf_hub_download", return_value=file):
            config, weights, _ = loaders.gemma_2_sae_huggingface_loader(
                repository, path, cfg_overrides=sizes
            )
        loaded = sae_lens.SAE.from_dict(loaders.handle_config_defaulting(config))
        loaded.load_state_dict(weights)
        keep(f"{repository}/{path}", loaded.encode(INPUTS), loaded(INPUTS))

    name = "gemma-scope-2b-pt-transcoders/layer_1/width_16k/average_l0_9"
    np.savez(folder_for(name) / "params.npz", **gemma_tensors())
    loaded = tracer.load_gemma_scope_transcoder(str(HERE / name / "params.npz"), 1, CPU)
    keep(name, loaded.encode(INPUTS), loaded(INPUTS))

    name = "gemma-scope-2-1b-pt/transcoder/layer_1_width_16k_l0_small_affine"
    tensors = {name.lower(): tensor for name, tensor in gemma_tensors().items()}
    tensors["affine_skip_connection"] = torch.randn(WIDTH, WIDTH) * 0.3
    save_file(tensors, folder_for(name) / "params.safetensors")
    config = {
        "architecture": "jump_relu",
        "hf_hook_point_in": "model.layers.1.pre_feedforward_layernorm.output",
        "hf_hook_point_out": "model.layers.1.post_feedforward_layernorm.output",
    }
    (HERE / name / "config.json").write_text(json.dumps(config))
    loaded = tracer.load_gemma_scope_2_transcoder(str(HERE / name / "params.safetensors"), 1, CPU)
    keep(name, loaded.encode(INPUTS), loaded(INPUTS))


def control_vector():
    """As repeng writes one: direction.L is row L of the inputs."""
    writer = gguf.GGUFWriter(HERE / "control.gguf", "controlvector")
    writer.add_string("controlvector.model_hint", "llama")
    writer.add_uint32("controlvector.layer_count", 2)
    for layer in (1, 2):
        writer.add_tensor(f"direction.{layer}", INPUTS[layer].numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    for old in filter(Path.is_dir, HERE.iterdir()):
        shutil.rmtree(old)
    of_sae_lens()
    of_sparsify()
    of_dictionary_learning()
    of_circuit_tracer()
    of_gemma_scope()
    control_vector()
    save_file(expected, HERE / "expected.safetensors")
