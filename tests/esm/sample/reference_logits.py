"""Writes transformers' logits for engine_test.cc: python reference_logits.py MODEL OUT.safetensors"""

import sys

import torch
from safetensors.torch import save_file
from transformers import EsmForMaskedLM

torch.manual_seed(0)
sequences = []
for length, mask_rate in [(40, 0), (23, 0.15), (23, 0.5), (1, 0), (2, 1)]:
    residues = torch.randint(4, 29, (length,)).masked_fill(torch.rand(length) < mask_rate, 32)
    sequences.append(torch.tensor([0, *residues, 2]))
tokens = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=1)
real = tokens != 1
with torch.no_grad():
    logits = EsmForMaskedLM.from_pretrained(sys.argv[1])(tokens, attention_mask=real.long()).logits
save_file({"tokens": tokens[real].float(), "logits": logits[real]}, sys.argv[2])
