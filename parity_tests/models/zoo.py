"""Tiny versions of well-known models. Each function gives a module and an example of its inputs."""

import torch
from torch import nn

ZOO = {}
TEXT = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4}


def member(function):
    def build(**options):
        torch.manual_seed(0)
        module, inputs = function(**options)
        return module.train(), inputs

    ZOO[function.__name__] = build
    return build


def text(batch=3, length=7, padded=True):
    ids = torch.randint(3, 50, (batch, length))
    mask = torch.ones_like(ids)
    if padded:
        mask[0, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def decoder(kind, depth=2, **options):
    import transformers

    options = {**TEXT, "num_key_value_heads": 2, "num_hidden_layers": depth, **options}
    config = transformers.AutoConfig.for_model(kind, **options)
    return transformers.AutoModelForCausalLM.from_config(config), text()


@member
def llama(**options):
    return decoder("llama", **options)


@member
def qwen3():
    return decoder("qwen3", head_dim=8, tie_word_embeddings=True)


@member
def gemma2(depth=4):
    return decoder("gemma2", depth, head_dim=4, sliding_window=4)


@member
def mixtral():
    return decoder("mixtral", num_local_experts=4, output_router_logits=True)


@member
def mamba():
    return decoder("mamba", state_size=4)


@member
def gpt2(depth=2):
    import transformers

    config = transformers.GPT2Config(
        vocab_size=50,
        n_embd=16,
        n_layer=depth,
        n_head=4,
        n_positions=32,
        bos_token_id=0,
        eos_token_id=0,
    )
    return transformers.GPT2LMHeadModel(config), text()


@member
def bert(depth=2):
    import transformers

    config = transformers.BertConfig(**TEXT, num_hidden_layers=depth, max_position_embeddings=32)
    return transformers.BertForMaskedLM(config), text()


@member
def t5():
    import transformers

    config = transformers.T5Config(
        vocab_size=50,
        d_model=16,
        d_kv=4,
        d_ff=24,
        num_layers=3,
        num_heads=4,
        decoder_start_token_id=0,
    )
    inputs = text() | {"labels": torch.randint(3, 50, (3, 5))}
    return transformers.T5ForConditionalGeneration(config), inputs


@member
def whisper():
    import transformers

    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 24}
    config = transformers.WhisperConfig(
        vocab_size=50,
        d_model=16,
        num_mel_bins=6,
        max_source_positions=10,
        max_target_positions=16,
        **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()},
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
        decoder_start_token_id=1,
    )
    inputs = {"input_features": torch.randn(3, 6, 20), "labels": torch.randint(3, 50, (3, 5))}
    return transformers.WhisperForConditionalGeneration(config), inputs


@member
def lora():
    import peft

    module, inputs = llama()
    config = peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM")
    return peft.get_peft_model(module, config), inputs


def images(size):
    return (torch.randn(3, 3, size, size),)


@member
def resnet():
    from timm.models.resnet import BasicBlock, ResNet

    return ResNet(BasicBlock, (2, 2, 1, 1), 5, channels=(64, 8, 8, 8)), images(64)


@member
def vit():
    from timm.models import VisionTransformer

    options = {"embed_dim": 16, "depth": 3, "num_heads": 2, "drop_path_rate": 0.2}
    return VisionTransformer(16, 4, num_classes=5, **options), images(16)


@member
def convnext():
    from timm.models import ConvNeXt

    return ConvNeXt(num_classes=5, depths=(1, 1, 2, 1), dims=(4, 8, 8, 8)), images(64)


@member
def efficientnet():
    import timm

    options = {"channel_multiplier": 0.1, "depth_multiplier": 0.2, "drop_rate": 0.2}
    module = timm.models.efficientnet._gen_efficientnet("efficientnet_b0", num_classes=5, **options)
    return module, images(64)


@member
def swin():
    from timm.models import SwinTransformer

    options = {"embed_dim": 8, "depths": (2, 2), "num_heads": (2, 2), "window_size": 2}
    return SwinTransformer(16, 2, num_classes=5, **options), images(16)


@member
def unet():
    import diffusers

    module = diffusers.UNet2DModel(
        block_out_channels=(8, 8),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=2,
        attention_head_dim=4,
    )
    return module, (torch.randn(3, 3, 8, 8), torch.tensor([1, 50, 700]))


@member
def lstm():
    module = nn.LSTM(4, 6, 2, batch_first=True, dropout=0.2, bidirectional=True)
    return module, (torch.randn(3, 5, 4),)


@member
def transformer_encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)
    padding = torch.arange(5) >= torch.tensor([[5], [3], [4]])
    inputs = {"src": torch.randn(3, 5, 8), "src_key_padding_mask": padding}
    return nn.TransformerEncoder(layer, 2), inputs


class Gan(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(
            nn.ConvTranspose2d(4, 6, 4),
            nn.BatchNorm2d(6),
            nn.ReLU(),
            nn.ConvTranspose2d(6, 3, 4, 2, 1),
        )
        self.critic = nn.Sequential(
            nn.utils.parametrizations.spectral_norm(nn.Conv2d(3, 4, 4, 2, 1)),
            nn.LeakyReLU(0.2, inplace=True),
            nn.Flatten(),
            nn.utils.spectral_norm(nn.Linear(64, 1)),
        )

    def forward(self, real):
        fake = self.generator(torch.randn(real.shape[0], 4, 1, 1)).tanh()
        loss = nn.functional.softplus(-self.critic(real)) + nn.functional.softplus(
            self.critic(fake)
        )
        return loss.mean()


@member
def gan():
    return Gan(), images(8)


@member
def mlp():
    layers = [nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.25), nn.Linear(8, 2)]
    return nn.Sequential(*layers), (torch.randn(6, 4),)
