"""Holds `lowtide.torch.estimate` against the peak resident memory of real steps, each in a process of its own.

python benchmarks/estimate.py [--models esm gpt2 resnet] [--ways plain full minimal] [--optimizer]
python benchmarks/estimate.py --large     # How long ESM-2 15B takes to estimate, and in how much memory.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import torch
import transformers as hf

import lowtide.torch

MIB = 2**20


def esm(layers=6, width=320, heads=20):
    config = hf.EsmConfig(
        vocab_size=33, pad_token_id=1, mask_token_id=32, position_embedding_type="rotary", token_dropout=True,
        num_hidden_layers=layers, hidden_size=width, num_attention_heads=heads, intermediate_size=4 * width,
        hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0,
    )  # fmt: skip
    return hf.EsmForMaskedLM(config)


def tokens(length, vocabulary):
    def make(size):
        ids = torch.randint(4, vocabulary, (size, length))
        return {"input_ids": ids, "labels": ids}

    return make


def images(size):
    return {"pixel_values": torch.randn(size, 3, 224, 224), "labels": torch.randint(2, (size,))}


def loss(model, batch):
    return model(**batch).loss


WORKLOADS = {
    "esm": (esm, tokens(512, 24), 8),
    "gpt2": (lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=4, use_cache=False)), tokens(256, 50257), 4),
    "resnet": (lambda: hf.ResNetForImageClassification(hf.ResNetConfig()), images, 8),
}


def status_bytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def predict(name, with_optimizer):
    make_model, make_batch, size = WORKLOADS[name]
    optimizer = torch.optim.AdamW if with_optimizer else None
    estimate = lowtide.torch.estimate(make_model, make_batch, loss, size=size, optimizer=optimizer)
    return {way.name: way.peak_bytes for way in [estimate.plain, *estimate.presets.values()]}


def measure(name, with_optimizer, way):
    make_model, make_batch, size = WORKLOADS[name]
    model, batch = make_model().train(), make_batch(size)
    optimizer = torch.optim.AdamW(model.parameters()) if with_optimizer else None
    if way != "plain":
        lowtide.torch.attach(model, policy=way)
    for _ in range(2):
        loss(model, batch).backward()
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()
    return status_bytes("VmHWM")


def in_new_process(*call):
    command = [sys.executable, __file__, "--call", json.dumps(call)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def large():
    wall, cpu = time.perf_counter(), time.process_time()
    estimate = lowtide.torch.estimate(
        lambda: esm(48, 5120, 40), tokens(1024, 24), loss, optimizer=torch.optim.AdamW, budget="320GiB"
    )
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"{estimate}\n\n{wall:.1f} s ({cpu:.1f} s of CPU time), peak {status_bytes('VmHWM') / MIB:.0f} MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--ways", nargs="+", default=["plain", "full"], help="plain, or presets that do not offload")
    parser.add_argument("--optimizer", action="store_true", help="train with AdamW")
    parser.add_argument("--large", action="store_true")
    parser.add_argument("--call", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.call:
        return print(json.dumps({"predict": predict, "measure": measure}[options.call[0]](*options.call[1:])))
    if options.large:
        return large()
    print("| Model | Way | Estimated, MiB | Measured, MiB | Error |\n|---|---|---|---|---|")
    for name in options.models:
        predicted = in_new_process("predict", name, options.optimizer)
        for way in options.ways:
            measured = in_new_process("measure", name, options.optimizer, way)
            error = predicted[way] / measured - 1
            print(f"| {name} | {way} | {predicted[way] / MIB:.0f} | {measured / MIB:.0f} | {error:+.1%} |", flush=True)


if __name__ == "__main__":
    main()
