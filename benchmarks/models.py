"""Models with random weights at their real configurations, and inputs for them."""

import torch
import torchvision
import transformers
from torch import nn

from blade_opt import Sample


def with_real_statistics(module: nn.Module, images: torch.Tensor) -> nn.Module:
    """Fits the batch norms to some images. Without that, random weights make values explode."""
    norms = [each for each in module.modules() if isinstance(each, nn.BatchNorm2d)]
    for path, layer in module.named_modules():  # as after training; else rounding errors explode
        if path.endswith(("bn3", "f.c.1")):
            layer.weight.data.fill_(0.2)
        if getattr(layer, "use_res_connect", False):
            layer.block[-1][1].weight.data.fill_(0.2)
    module.eval()
    for norm in norms:
        norm.train().momentum = 1.0
    with torch.no_grad():
        module(images)
    return module.eval()


def vision(name: str) -> nn.Module:
    return torchvision.models.get_model(name).eval()


def efficientnet() -> nn.Module:
    """Its activations vanish with the default statistics, which would hide any error."""
    return with_real_statistics(vision("efficientnet_b0"), torch.randn(4, 3, 224, 224))


def vit() -> nn.Module:
    import timm

    return timm.create_model("vit_base_patch16_224").eval()


def bert() -> nn.Module:
    return transformers.BertModel(transformers.BertConfig()).eval()


def gpt2() -> nn.Module:
    return transformers.GPT2Model(transformers.GPT2Config(use_cache=False)).eval()


def llama() -> nn.Module:
    """As Llama-160M."""
    sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
    config = transformers.LlamaConfig(num_hidden_layers=12, use_cache=False, **sizes)
    return transformers.LlamaModel(config).eval()


def qwen() -> nn.Module:
    """Eight layers of Qwen3-0.6B."""
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "vocab_size": 32000}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
    config = transformers.Qwen3Config(num_hidden_layers=8, use_cache=False, **sizes, **heads)
    return transformers.Qwen3Model(config).eval()


def modernbert() -> nn.Module:
    return transformers.ModernBertModel(transformers.ModernBertConfig()).eval()


def regnet() -> nn.Module:
    return with_real_statistics(vision("regnet_y_3_2gf"), torch.randn(4, 3, 224, 224))


def segformer() -> nn.Module:
    """As SegFormer-B1 for ADE20K."""
    config = transformers.SegformerConfig(hidden_sizes=[64, 128, 320, 512], num_labels=150)
    return transformers.SegformerForSemanticSegmentation(config).eval()


def wav2vec2() -> nn.Module:
    return transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config()).eval()


def clip() -> nn.Module:
    """The image half of CLIP ViT-B/32."""
    return transformers.CLIPVisionModel(transformers.CLIPVisionConfig()).eval()


def deberta() -> nn.Module:
    """As DeBERTa-v3-base."""
    sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
    config = transformers.DebertaV2Config(
        num_hidden_layers=12,
        relative_attention=True,
        position_buckets=256,
        pos_att_type=["p2c", "c2p"],
        norm_rel_ebd="layer_norm",
        share_att_key=True,
        position_biased_input=False,
        **sizes,
    )
    return transformers.DebertaV2Model(config).eval()


def deeplab() -> nn.Module:
    return with_real_statistics(detector("deeplabv3_resnet50"), torch.randn(4, 3, 224, 224))


def sound(batch: int, seconds: int, device: str) -> Sample:
    return Sample(torch.randn(batch, seconds * 16000, device=device, dtype=torch.float16))


def detector(name: str, **options) -> nn.Module:
    return torchvision.models.get_model(name, weights=None, weights_backbone=None, **options).eval()


def images(batch: int, device: str, dtype=torch.float16, side: int = 224) -> Sample:
    return Sample(torch.randn(batch, 3, side, side, device=device, dtype=dtype))


def tokens(batch: int, length: int, device: str) -> Sample:
    """Rows after the first are padded, as in a real batch."""
    lengths = torch.randint(length // 2, length + 1, (batch, 1), device=device)
    lengths[0] = length
    mask = (torch.arange(length, device=device) < lengths).long()
    ids = torch.randint(1000, 30000, (batch, length), device=device)
    return Sample(input_ids=ids * mask, attention_mask=mask)


def score_error(actual, expected) -> float:
    """For detectors in half precision, where near-ties reorder boxes: the sorted scores."""
    [ours], [theirs] = (each[1] if isinstance(each, tuple) else each for each in (actual, expected))
    if ours["scores"].shape != theirs["scores"].shape:
        return float("inf")
    return ((ours["scores"] - theirs["scores"]).abs().max() / theirs["scores"].max()).item()
