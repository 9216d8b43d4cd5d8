import contextlib
import copy
import os

import pytest
import torch
import transformers

from support.loss import LogitsWatch, assert_near, split
from support.memory import MIB, peak, settle
from support.training import attached

V = 211
SIZES = {"vocab_size": V, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}
DECODER = {"intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 16}
CAUSAL = {
    "llama": DECODER | {"tie_word_embeddings": True},
    "gpt2": {},
    "qwen3": DECODER,
    "gemma2": DECODER | {"final_logit_softcapping": 0.5},
    "cohere": DECODER | {"logit_scale": 0.25},
    "granite": DECODER | {"logits_scaling": 3.0},
    "phi": {"intermediate_size": 48},
    "gpt_neox": {"intermediate_size": 48},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16},
    "mixtral": DECODER | {"num_local_experts": 2, "output_router_logits": True},
}
MASKED = {
    "bert": {"intermediate_size": 48},
    "esm": {"intermediate_size": 48, "position_embedding_type": "rotary", "mask_token_id": 1},
    "distilbert": {"hidden_dim": 48},
}

pytestmark = pytest.mark.filterwarnings("error:split_loss=True saves nothing")


def make(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **(CAUSAL | MASKED)[kind])
    model = (transformers.AutoModelForCausalLM if kind in CAUSAL else transformers.AutoModelForMaskedLM).from_config(
        config
    )
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return model.train()


def batch():
    tokens = torch.randint(2, V, (3, 40), generator=torch.Generator().manual_seed(1))
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens % 3 == 0, -100)}


def step(model, inputs):
    torch.manual_seed(2)
    output = model(**inputs)
    output.loss.backward()
    # Softmax ignores a bias of the keys, whose gradient is therefore rounding noise alone.
    named = [(name, p.grad) for name, p in model.named_parameters() if p.grad is not None]
    noise = ("key.bias", "k_proj.bias", "k_lin.bias")
    return output, [output.loss, *(gradient for name, gradient in named if not name.endswith(noise))]


def compare(model, inputs, tolerance=1e-5):
    plain, expected = step(copy.deepcopy(model), inputs)
    with split(model), LogitsWatch(plain.logits.shape[-1]) as watch:
        output, found = step(model, inputs)
    assert watch.rows <= 1
    assert_near([output.logits, *found], [plain.logits, *expected], tolerance)


@pytest.mark.parametrize("kind", CAUSAL | MASKED)
def test_architectures_equal_plain_without_whole_logits(kind):
    compare(make(kind), batch())


@pytest.mark.slow
@pytest.mark.skipif("LOWTIDE_GPT2" not in os.environ, reason="LOWTIDE_GPT2 names GPT-2's weights")
def test_real_gpt2_equals_plain():
    tokenizer = transformers.AutoTokenizer.from_pretrained(os.environ["LOWTIDE_GPT2"])
    tokens = tokenizer(contextlib.ExitStack.__doc__ + contextlib.contextmanager.__doc__, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(os.environ["LOWTIDE_GPT2"], dtype=torch.float32)
    compare(model.train(), {"input_ids": tokens, "labels": tokens})


def test_a_frozen_head_and_a_given_count_of_items():
    model = make("qwen3")
    model.lm_head.requires_grad_(False)
    compare(model, batch() | {"num_items_in_batch": torch.tensor(1000)})


def test_autocast():
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        compare(make("llama"), batch(), 3e-2)


@pytest.mark.parametrize("count", [{}, {"num_items_in_batch": torch.tensor(0)}])
def test_a_batch_without_labels_behaves_as_in_plain(count):
    inputs = batch() | {"labels": torch.full((3, 40), -100)} | count
    with split(make("llama")) as model:
        found = step(model, inputs)[1]
    torch.testing.assert_close(found, step(make("llama"), inputs)[1], equal_nan=True)


def test_generation_is_unchanged():
    prompt = batch()["input_ids"][:, :4]
    with split(make("llama").eval()) as model:
        found = model.generate(prompt, max_new_tokens=3)
    assert torch.equal(found, model.generate(prompt, max_new_tokens=3))


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("options", [{}, {"target_modules": ["q_proj", "lm_head"]}, {"modules_to_save": ["lm_head"]}])
def test_peft_may_wrap_the_model_after_attach(options):
    import peft

    def wrap(model):
        torch.manual_seed(3)
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options))

    with split(make("qwen3")) as model:
        model = wrap(model)
        with LogitsWatch(V) as watch:
            found = step(model, batch())[1]
    assert watch.rows <= 1
    assert_near(found, step(wrap(make("qwen3")), batch())[1])


def train(model, folder, trainer=transformers.Trainer, arguments=transformers.TrainingArguments, **options):
    rows = [dict(zip(batch(), row, strict=True)) for row in zip(*batch().values(), strict=True)] * 4
    options = {"max_steps": 2, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 3} | options
    settings = arguments(folder, use_cpu=True, optim="sgd", learning_rate=0.1, save_strategy="no", **options)
    with LogitsWatch(V) as watch:
        loss = trainer(model, settings, train_dataset=rows).train().training_loss
    return watch.rows, [torch.tensor(loss), *model.parameters()]


@pytest.mark.parametrize("options", [{}, {"label_smoothing_factor": 0.1}, {"bf16": True}])
def test_trainer(tmp_path, options):
    from accelerate.state import AcceleratorState

    try:
        with split(make("llama")) as model:
            rows, found = train(model, tmp_path, **options)
        plain_rows, expected = train(make("llama"), tmp_path, **options)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert rows <= 1 < plain_rows
    assert_near(found, expected, 1e-2 if "bf16" in options else 1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:split_loss=True has had no effect")
def test_the_saving_holds_under_trl(tmp_path):
    import datasets
    import tokenizers
    import trl

    vocabulary, shape = 32768, (8, 512)  # 512 MiB of logits.
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<eos>": 1}, "<pad>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")
    rows = datasets.Dataset.from_dict({"input_ids": torch.randint(2, vocabulary, shape).tolist()})
    config = transformers.LlamaConfig(**SIZES | DECODER | {"vocab_size": vocabulary})
    model = transformers.LlamaForCausalLM(config)
    settings = trl.SFTConfig(tmp_path, max_steps=2, use_cpu=True, bf16=False, save_strategy="no", report_to=[])
    trainer = trl.SFTTrainer(model, settings, train_dataset=rows, processing_class=tokenizer)
    tokens = trl.kernels.chunked_logprob.TOKEN_CHUNK_SIZE
    limit = settle() + 300 * MIB
    with attached(model, limit, split_loss=True) as budget:
        trainer.train()
        assert budget.report().steps == 2
    assert peak() <= limit
    assert tokens == trl.kernels.chunked_logprob.TOKEN_CHUNK_SIZE
