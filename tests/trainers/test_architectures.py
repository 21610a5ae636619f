"""Tiny random models of transformers, through `Trainer`, with and without us."""

import pytest
import torch

from onmt_gradlog import open_run
from tests.support.plant import force_experiments

transformers = pytest.importorskip("transformers")

from onmt_gradlog.huggingface import GradlogCallback  # noqa: E402
from tests.trainers.test_huggingface import collate, samples  # noqa: E402

TOKENS = {"vocab_size": 40, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
USUAL = SIZES | {"intermediate_size": 24}
LLAMA = USUAL | {"num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {"num_experts_per_tok": 2, "output_router_logits": True}
BART = {"d_model": 16, "decoder_start_token_id": 1} | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_decoder_layers": 2}
T5 |= {"num_heads": 2, "decoder_start_token_id": 0}
ARCHITECTURES = {
    "CausalLM": {
        **dict.fromkeys(("gpt2", "bloom", "falcon", "mpt"), SIZES),
        **dict.fromkeys(("gpt_neox", "phi", "biogpt"), USUAL),
        **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "gemma2", "olmo2"), LLAMA),
        "opt": SIZES | {"ffn_dim": 24, "word_embed_proj_dim": 16},
        "rwkv": {"hidden_size": 16, "num_hidden_layers": 12},
        "mamba": {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4},
        "recurrent_gemma": LLAMA | {"num_hidden_layers": 3, "lru_width": 16},
        "mixtral": LLAMA | EXPERTS | {"num_local_experts": 4},
        "qwen3_moe": LLAMA | EXPERTS | {"num_experts": 4, "moe_intermediate_size": 8},
        "olmoe": LLAMA | EXPERTS | {"num_experts": 4},
    },
    "Seq2SeqLM": {
        **dict.fromkeys(("bart", "mbart", "marian", "pegasus", "m2m_100"), BART),
        **dict.fromkeys(("t5", "mt5"), T5),
        "switch_transformers": T5 | {"num_experts": 2},
    },
    "MaskedLM": {
        **dict.fromkeys(("bert", "roberta", "deberta-v2"), USUAL),
        "albert": USUAL | {"embedding_size": 8},
        "distilbert": SIZES | {"hidden_dim": 24},
    },
}
TASKS = {name: task for task, models in ARCHITECTURES.items() for name in models}


def train(name, folder, callbacks, **arguments):
    task = TASKS[name]
    config = transformers.AutoConfig.for_model(name, **TOKENS, **ARCHITECTURES[task][name])
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    arguments = {
        "max_steps": 6,
        "per_device_train_batch_size": 4,
        "learning_rate": 0.01,
    } | arguments
    transformers.Trainer(
        model,
        transformers.TrainingArguments(
            folder, report_to="none", use_cpu=True, save_strategy="no", **arguments
        ),
        data_collator=collate,
        train_dataset=samples(24, "t5" if task == "Seq2SeqLM" else "causal"),
        callbacks=callbacks,
    ).train()
    return model.state_dict()


CASES = [(name, {}) for name in TASKS]
CASES += [("rwkv", {"learning_rate": 0}), ("llama", {"label_smoothing_factor": 0.1})]
CASES += [
    ("llama", {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": way})
    for way in ({"use_reentrant": True}, {"use_reentrant": False})
]


@pytest.mark.parametrize(("name", "arguments"), CASES, ids=str)
def test_the_weights_are_stocks_and_the_wiring_is_sound(name, arguments, tmp_path, monkeypatch):
    twins = force_experiments(monkeypatch.setattr)
    ours = train(name, tmp_path, [GradlogCallback(log_all=True)], **arguments)
    torch.testing.assert_close(ours, train(name, tmp_path, [], **arguments), atol=0, rtol=0)
    run = open_run(tmp_path / "gradlog")
    assert len(twins) >= 2 and run.lines()["loss"].notna().all()
    wiring = ("rows_mixed", "future_leak", "order_ignored")
    assert [finding for finding in run.findings() if finding.rule in wiring] == []
