"""A model that a notebook holds is saved as a folder named by its content."""

import nnsight
import pytest
import torch
import transformers
from transformer_lens.model_bridge import TransformerBridge

from circuitaudit.engine.weights import fingerprint, read_weights
from circuitaudit.errors import AuditError
from circuitaudit.models.loaded import save_loaded_model


def loaded(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def bridge_of(folder):
    return TransformerBridge.boot_transformers(str(folder), device="cpu")


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "gemma2"])
def test_each_library_s_model_is_saved_with_its_own_weights(model_of, tmp_path, family):
    folder = model_of(family)
    model, tokenizer = loaded(folder)
    for given in (
        (model, tokenizer),
        (nnsight.NNsight(model), tokenizer),
        (bridge_of(folder), None),
    ):
        saved = save_loaded_model(*given, tmp_path)
        assert fingerprint(read_weights(saved)) == fingerprint(read_weights(folder))
        assert (saved / "tokenizer.json").is_file()


def test_the_folder_follows_the_content(model_of, tmp_path):
    model, tokenizer = loaded(model_of("gpt2"))
    first = save_loaded_model(model.train(), tokenizer, tmp_path)
    written = (first / "model.safetensors").stat().st_mtime_ns
    assert model.training and all(parameter.requires_grad for parameter in model.parameters())
    assert save_loaded_model(*loaded(model_of("gpt2")), tmp_path) == first
    assert (first / "model.safetensors").stat().st_mtime_ns == written
    model.transformer.ln_f.bias.data[0] += 1e-4
    second = save_loaded_model(model, tokenizer, tmp_path)
    tokenizer.bos_token = "w0"
    assert len({first, second, save_loaded_model(model, tokenizer, tmp_path)}) == 3


def test_what_the_weights_do_not_hold_is_refused(model_of, tmp_path):
    model, tokenizer = loaded(model_of("gpt2"))
    model.transformer.h[1].mlp.register_forward_hook(lambda _, __, output: torch.zeros_like(output))
    folded = bridge_of(model_of("gpt2"))
    folded.enable_compatibility_mode(disable_warnings=True)
    for given, reason in (
        ((model, tokenizer), "Remove its hooks"),
        ((model, None), "no tokenizer"),
        ((model.transformer, tokenizer), "not a causal language model"),
        ((loaded(model_of("gpt2"))[0].to("meta"), tokenizer), "in memory"),
        ((folded, None), "compatibility mode"),
    ):
        with pytest.raises(AuditError, match=reason):
            save_loaded_model(*given, tmp_path)
