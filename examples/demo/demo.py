"""Fine-tunes ESM-2 for a few steps three ways, and compares peak memory, step time and gradients.

Each way runs in a process of its own, because peak resident memory belongs to a process.
"""

import argparse
import hashlib
import multiprocessing
import statistics
import sys
import time
import warnings
from pathlib import Path

from proteins import ALPHABET, generated_sequences, masked_batches, read_sequences
from tqdm import tqdm

MIB = 2**20
WAYS = ("plain", "checkpointing", "lowtide")


def status(field):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def load_model(name):
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if name is None:
        shape = {"num_hidden_layers": 6, "hidden_size": 320, "num_attention_heads": 20, "intermediate_size": 1280}
        tokens = {"vocab_size": len(ALPHABET), "pad_token_id": 1, "mask_token_id": 32, "token_dropout": True}
        dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        config = transformers.EsmConfig(
            **shape, **tokens, **dropout, position_embedding_type="rotary", layer_norm_eps=1e-5
        )
        return transformers.EsmForMaskedLM(config)
    try:
        kind = transformers.AutoConfig.from_pretrained(name).model_type
        if kind == "esm":
            return transformers.EsmForMaskedLM.from_pretrained(name)
    except (OSError, ValueError) as error:
        sys.exit(f"\nThe model {name!r} cannot be loaded. Give a Hub name or a folder with an ESM-2 model.\n{error}")
    sys.exit(f"\n{name!r} is a {kind} model. Give an ESM-2 model, such as facebook/esm2_t6_8M_UR50D.")


def fine_tune(way, options, sequences, limit, pipe):
    import torch

    import lowtide.torch

    torch.manual_seed(0)
    model = load_model(options.model).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    before = status("VmRSS")
    if way == "checkpointing":
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            model.gradient_checkpointing_enable()
    elif way == "lowtide":
        budget = lowtide.torch.attach(model, budget=limit)  # The one line.

    seconds, gradients = [], hashlib.sha256()
    for batch in masked_batches(sequences, options.steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        try:
            model(**batch).loss.backward()
            optimizer.step()
        except lowtide.BudgetError as error:
            sys.exit(f"\n{error}")
        seconds.append(time.perf_counter() - start)
        for parameter in model.parameters():
            if parameter.grad is not None:
                gradients.update(parameter.grad.contiguous().view(torch.uint8).numpy())
        pipe.send(None)
    result = {"before": before, "peak": status("VmHWM"), "seconds": seconds, "gradients": gradients.digest()}
    pipe.send(result | {"recomputed": budget.report().recomputed_bytes if way == "lowtide" else 0})


def run(way, options, sequences, limit, bar):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=fine_tune, args=(way, options, sequences, limit, theirs))
    process.start()
    theirs.close()
    bar.set_description(way)
    try:
        while (result := ours.recv()) is None:
            bar.update()
    except EOFError:
        sys.exit(1)
    process.join()
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a Hub name or a folder")
    parser.add_argument("--data", type=Path, help="a FASTA file")
    parser.add_argument("--steps", type=int, choices=range(2, 1001), metavar="N", default=5)
    options = parser.parse_args()
    try:
        sequences = read_sequences(options.data) if options.data else generated_sequences()
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    print("Model:", options.model or "ESM-2 8M's architecture with random weights (MODEL= names another)")
    print(
        "Data: ",
        f"{len(sequences)} sequences from {options.data}"
        if options.data
        else "generated sequences (DATA= names a FASTA file)",
    )

    results, limit = {}, None
    with tqdm(total=len(WAYS) * options.steps, unit="step") as bar:
        for way in WAYS:
            results[way] = run(way, options, sequences, limit, bar)
            if way == "checkpointing":  # lowtide gets a third less room to grow in.
                limit = (2 * results[way]["peak"] + results[way]["before"]) // 3

    print(f"\n{'':15}{'peak memory':>13}{'growth':>12}{'step time':>11}  gradients")
    for way, result in results.items():
        equal = "equal to plain, bit for bit" if result["gradients"] == results["plain"]["gradients"] else "DIFFERENT"
        peak, growth = result["peak"] / MIB, (result["peak"] - result["before"]) / MIB
        seconds = statistics.median(result["seconds"][1:])
        print(f"{way:15}{peak:9,.0f} MiB{growth:8,.0f} MiB{seconds:9.2f} s  {'' if way == 'plain' else equal}")
    recomputed = results["lowtide"]["recomputed"] / MIB
    print(f"\nlowtide's budget was {limit / MIB:,.0f} MiB. In the last step it recomputed {recomputed:,.0f} MiB.")
    if results["lowtide"]["gradients"] != results["plain"]["gradients"]:
        sys.exit(1)


if __name__ == "__main__":
    main()
