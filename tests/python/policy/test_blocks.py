import peft
import pytest
import torch
import transformers as hf
from torch import nn

from lowtide.torch._blocks import find_blocks, tensor_names

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
BERT_NAMES = {
    "attention.self.query": "query_proj",
    "attention.self.key": "key_proj",
    "attention.self.value": "value_proj",
    "attention.output.dense": "out_proj",
    "intermediate.dense": "mlpwi",
    "output.dense": "mlpwo",
}
LLAMA_NAMES = {
    "self_attn.q_proj": "query_proj",
    "self_attn.k_proj": "key_proj",
    "self_attn.v_proj": "value_proj",
    "self_attn.o_proj": "out_proj",
    "mlp.gate_proj": "mlpwi_0",
    "mlp.up_proj": "mlpwi_1",
    "mlp.down_proj": "mlpwo",
}
GPT2_NAMES = {"attn.c_attn": "qkv_proj", "attn.c_proj": "out_proj", "mlp.c_fc": "mlpwi", "mlp.c_proj": "mlpwo"}


def build(kind, **options):
    with torch.device("meta"):
        return hf.AutoModel.from_config(hf.AutoConfig.for_model(kind, **options))


def paths_of(model, class_ending):
    return [path for path, module in model.named_modules() if type(module).__name__.endswith(class_ending)]


def mlp():
    return nn.Sequential(nn.Linear(2, 2), nn.GELU(), nn.Linear(2, 2))


class Holder(nn.Module):
    def __init__(self, **children):
        super().__init__()
        for name, child in children.items():
            self.add_module(name, child)


class Block(Holder):
    def __init__(self):
        super().__init__(up=nn.Linear(2, 2), down=nn.Linear(2, 2))


@pytest.mark.parametrize(
    ("kind", "options", "block"),
    [
        ("esm", {**SIZES, "vocab_size": 33}, "EsmLayer"),
        ("bert", {**SIZES, "num_hidden_layers": 1}, "BertLayer"),
        ("gpt2", {"n_layer": 3}, "GPT2Block"),
        ("vit", SIZES, "ViTLayer"),
        ("t5", {"num_layers": 2}, "T5Block"),
        ("resnet", {}, "ResNetBottleNeckLayer"),
        ("resnet", {"depths": [1, 1, 1, 1], "layer_type": "basic"}, "ResNetBasicLayer"),
    ],
)
def test_finds_the_layers_of_known_models(kind, options, block):
    model = build(kind, **options)
    assert find_blocks(model) == paths_of(model, block) != []


@pytest.mark.parametrize(
    ("make", "blocks"),
    [
        (lambda: nn.Sequential(nn.Embedding(2, 2), mlp(), mlp(), nn.Linear(2, 2)), ["1", "2"]),
        (
            lambda: Holder(layer1=nn.Sequential(Block()), layer2=nn.Sequential(Block(), Block()), head=mlp()),
            ["layer1.0", "layer2.0", "layer2.1"],
        ),
        (lambda: Holder(all=nn.ModuleList([nn.ModuleList([Block(), mlp()])])), ["all.0.0", "all.0.1"]),
        (lambda: Holder(all=nn.ModuleList([Block()] * 3)), ["all.0"]),
        (lambda: nn.Sequential(*[Holder(experts=nn.ModuleList([mlp(), mlp()])) for _ in "ab"]), ["0", "1"]),
        (lambda: Holder(first=Block(), second=Block()), ["first", "second"]),
        (lambda: Holder(all=nn.ModuleList([nn.LSTM(2, 2), nn.LSTM(2, 2)])), ["all.0", "all.1"]),
        (lambda: nn.Sequential(torch.compile(Block(), backend="eager"), Block()), ["0", "1"]),
        (mlp, [""]),
        (Block, []),
    ],
)
def test_finds_the_blocks_of_other_models(make, blocks):
    assert find_blocks(make()) == blocks


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("esm", {**SIZES, "vocab_size": 33}, BERT_NAMES),
        ("bert", SIZES, BERT_NAMES),
        ("gpt2", {"n_layer": 2}, GPT2_NAMES),
        ("llama", SIZES, LLAMA_NAMES),
    ],
)
def test_gives_maxtext_names(kind, options, expected):
    model = build(kind, **options)
    blocks = find_blocks(model)
    assert len(blocks) == 2
    assert tensor_names(model) == {f"{block}.{path}": name for block in blocks for path, name in expected.items()}


def test_names_every_linear_layer_of_a_vit_block():
    model = build("vit", **SIZES)
    names = tensor_names(model)
    linear = [path for path in paths_of(model, "Linear") if path.startswith(find_blocks(model)[0])]
    assert [names[path] for path in linear] == ["query_proj", "key_proj", "value_proj", "out_proj", "mlpwi", "mlpwo"]


def test_wrappers_change_neither_blocks_nor_names():
    model = peft.get_peft_model(build("llama", **SIZES), peft.LoraConfig(target_modules="all-linear"))
    model.layers[1] = torch.compile(model.layers[1], backend="eager")
    first, second = "base_model.model.layers.0", "base_model.model.layers.1"
    assert find_blocks(model) == [first, second]
    expected = {
        f"{block}.{path}": name for block in (first, second + "._orig_mod") for path, name in LLAMA_NAMES.items()
    }
    assert tensor_names(model) == expected
    assert tensor_names(model, {"layers.1.mlp": "mine"})[second + "._orig_mod.mlp"] == "mine"


def test_patterns_extend_the_table_and_the_longest_counts():
    model = Holder(blocks=nn.ModuleList([Block(), Block()]))
    names = tensor_names(model, {"blocks.1.up": "last", "*.up": "mlpwi", "blocks.*.down": "mlpwo"})
    assert names == {"blocks.0.up": "mlpwi", "blocks.1.up": "last", "blocks.0.down": "mlpwo", "blocks.1.down": "mlpwo"}


def test_a_pattern_that_matches_nothing_names_the_nearest_paths():
    with pytest.raises(ValueError, match=r'end in "self\.query"'):
        tensor_names(build("bert", **SIZES), {"*.self.qeury": "q"})
    with pytest.raises(TypeError, match="maps module paths"):
        tensor_names(Block(), ["up"])
