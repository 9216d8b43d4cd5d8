"""TRL's SFTTrainer with LoRA and bf16."""

import tempfile

import datasets
import peft
import tokenizers
import toy
import transformers
import trl

import lowtide.torch


def train(model, folder):
    words = tokenizers.models.WordLevel({"<pad>": 0, "<bos>": 1, "<eos>": 2}, "<pad>")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="<pad>", bos_token="<bos>", eos_token="<eos>"
    )
    # TRL switches checkpointing on by default, which would recompute every layer whatever the budget.
    arguments = trl.SFTConfig(
        folder, max_steps=3, bf16=True, use_cpu=True, activation_checkpointing=False, save_strategy="no", report_to=[]
    )
    transformers.set_seed(0)
    trl.SFTTrainer(
        model,
        arguments,
        train_dataset=datasets.Dataset.from_list([{"input_ids": row["input_ids"].tolist()} for row in toy.records()]),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1, task_type="CAUSAL_LM"),
    ).train()


if __name__ == "__main__":
    model = toy.model()
    budget = lowtide.torch.attach(model, budget="auto")
    with tempfile.TemporaryDirectory() as folder:
        train(model, folder)
    print(budget.report())
