"""Protein sequences for the demo, as batches for masked-language modelling."""

import gzip
import random

RESIDUES = "LAGVSERTIDPKQNFYMHWCXBUZO"
ALPHABET = ["<cls>", "<pad>", "<eos>", "<unk>", *RESIDUES, ".", "-", "<null_1>", "<mask>"]
TOKEN = {symbol: number for number, symbol in enumerate(ALPHABET)}
BATCH, LONGEST = 8, 510


def generated_sequences():
    draw = random.Random(0)
    return ["".join(draw.choices(RESIDUES[:20], k=draw.randint(400, LONGEST))) for _ in range(64)]


def read_sequences(path):
    sequences = []
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            for number, text in enumerate(file, 1):
                line = "".join(text.split()).upper()
                if line.startswith(">"):
                    sequences.append([])
                elif sequences and not line.startswith((";", "#", "!")):
                    if strange := [letter for letter in line if letter not in RESIDUES + "J.-*"]:
                        raise ValueError(f"{path}, line {number}: {strange[0]!r} is not an amino acid.")
                    sequences[-1].append(line)
    except (UnicodeDecodeError, EOFError) as error:
        raise ValueError(f"{path} is not a whole UTF-8 text: {error}") from error
    sequences = [sequence for lines in sequences if (sequence := "".join(lines).rstrip("*"))]
    if not sequences:
        raise ValueError(f"{path} has no sequences. In a FASTA file each follows a line that starts with '>'.")
    return sequences


def masked_batches(sequences, steps):
    import torch

    draw = random.Random(0)
    for _ in range(steps):
        chosen = [sequence[:LONGEST] for sequence in draw.choices(sequences, k=BATCH)]
        tokens = torch.full((BATCH, max(map(len, chosen)) + 2), TOKEN["<pad>"])
        labels = torch.full_like(tokens, -100)
        for row, sequence in enumerate(chosen):
            numbers = [TOKEN["<cls>"], *(TOKEN.get(letter, TOKEN["X"]) for letter in sequence), TOKEN["<eos>"]]
            tokens[row, : len(numbers)] = torch.tensor(numbers)
            masked = draw.sample(range(1, len(sequence) + 1), max(1, round(0.15 * len(sequence))))
            labels[row, masked] = tokens[row, masked]
            tokens[row, masked] = TOKEN["<mask>"]
        yield {"input_ids": tokens, "attention_mask": tokens != TOKEN["<pad>"], "labels": labels}
