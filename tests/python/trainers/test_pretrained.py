"""Models with their published weights under transformers.Trainer, against the same run without lowtide."""

import pytest
import torch
import transformers as hf

from support.training import AMPLE, assert_same, attached, evicted_bytes, forced_eviction, snapshot

pytestmark = pytest.mark.slow


def tokens(high=1000):
    return torch.randint(4, high, (24,))


def text():
    ids = tokens(24)
    return {"input_ids": ids, "labels": ids}


def image():
    return {"pixel_values": torch.randn(3, 224, 224), "labels": 1}


ESM = "facebook/esm2_t6_8M_UR50D"
MODELS = {
    "gpt2": (hf.AutoModelForCausalLM, "openai-community/gpt2", text),
    "bert": (hf.AutoModelForMaskedLM, "google-bert/bert-base-uncased", text),
    "vit": (hf.AutoModelForImageClassification, "google/vit-base-patch16-224", image),
    "resnet": (hf.AutoModelForImageClassification, "microsoft/resnet-50", image),
    "t5": (hf.AutoModelForSeq2SeqLM, "google-t5/t5-small", lambda: {"input_ids": tokens(), "labels": tokens()}),
    "whisper": (
        hf.AutoModelForSpeechSeq2Seq,
        "openai/whisper-tiny",
        lambda: {"input_features": torch.randn(80, 3000), "labels": tokens()},
    ),
    "esm-masked": (hf.AutoModelForMaskedLM, ESM, text),
    "esm-classes": (hf.AutoModelForSequenceClassification, ESM, lambda: {"input_ids": tokens(24), "labels": 1}),
}


@pytest.mark.parametrize("name", MODELS)
def test_two_updates_equal_plain(name, tmp_path):
    kind, source, make_record = MODELS[name]

    def load():
        torch.manual_seed(0)
        return kind.from_pretrained(source, dtype=torch.float32)

    def train(model):
        arguments = hf.TrainingArguments(
            tmp_path, max_steps=2, per_device_train_batch_size=2, optim="sgd", learning_rate=0.01, save_strategy="no"
        )
        hf.Trainer(model, arguments, train_dataset=[make_record() for _ in range(4)]).train()
        return snapshot(model)

    expected = train(load())
    model = load()
    untrained = snapshot(model)
    with attached(model, AMPLE) as budget, forced_eviction(0.3):
        assert_same(train(model), expected)
        assert evicted_bytes(budget.report()) > 0
    assert any(not torch.equal(untrained[key], expected[key]) for key in model.state_dict())
