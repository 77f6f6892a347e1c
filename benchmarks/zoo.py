"""Many kinds of model, on inputs and shapes that no sample had: `python -m benchmarks.zoo`.

Prints each model's error against Torch, its engines, and the share of its FLOPs that they run.
"""

import argparse
import math
import sys
import time
import warnings
from functools import partial

import torch
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

import blade_opt
from benchmarks import models
from benchmarks.real_data import SENTENCES, normalized, photos
from blade_opt import Sample
from blade_opt.capture import torchscript
from blade_opt.compare import compare, relative_error
from blade_opt.runtime.module import session_of

BACKENDS = {"cpu": "onnxruntime", "cuda": "tensorrt"}
TOLERANCE = {"cpu": 1e-4, "cuda": 5e-3}  # by default, Torch convolves in TF32 on a GPU
LEAST_SHARE = 0.9
MOST_UNMATCHED = 0.05  # of a detector's boxes, which near-ties at a threshold may swap


def detector(name, scripted, pretrained):
    options = {"score_thresh": 0.05, "detections_per_img": 30}
    if "rcnn" in name:
        options = {"box_score_thresh": 0.05, "box_detections_per_img": 30}
        options["rpn_post_nms_top_n_test"] = 200
    options.update({} if "ssd" in name else {"min_size": 320, "max_size": 512})
    module = models.detector(name, num_classes=11, **options)
    models.with_real_statistics(module.backbone, normalized(photos(0, 4, 320, 320)))
    for path, layer in module.named_modules():  # random heads would score all boxes alike
        if path.endswith(("cls_logits", "cls_score")):
            layer.weight.data *= 100 if "retina" in name else 5
        if path.endswith("regression_head") and "ssd" in name:  # and make boxes 60 times the image
            for weight in layer.parameters():
                weight.data *= 0.1

    def call(first, *sizes):
        return Sample([photos(first + i, 1, *size)[0] for i, size in enumerate(sizes)])

    calls = [call(0, (240, 400)), call(1, (400, 240)), call(2, (300, 300)), call(3, (280, 360))]
    return torchscript.script(module) if scripted else module, calls[:3], calls[3:]


def torchvision_model(make, pretrained):
    module = models.with_real_statistics(make(), normalized(photos(0, 6, 224, 224)))
    shapes = [(0, 1, 160, 160), (1, 3, 256, 288), (4, 2, 200, 232), (3, 1, 224, 224)]
    calls = [Sample(normalized(photos(*shape))) for shape in shapes]
    return module, calls[:2], calls[2:]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.tags = nn.Embedding(30000, 128), nn.Linear(512, 17)
        self.lstm = nn.LSTM(128, 256, 2, batch_first=True, bidirectional=True)

    def forward(self, input_ids):
        return self.tags(self.lstm(self.words(input_ids))[0]).log_softmax(-1)


def tagger(pretrained):
    calls = [Sample(torch.randint(30000, shape)) for shape in [(1, 4), (8, 60), (3, 17), (1, 41)]]
    return Tagger().eval(), calls[:2], calls[2:]


def from_hub(kind, name, pretrained, **config):
    model = getattr(transformers, kind)
    return (
        model.from_pretrained(name) if pretrained else model(model.config_class(**config))
    ).eval()


def text_model(kind, name, pretrained):
    if pretrained:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        batches = [SENTENCES[:1], SENTENCES[1:7], SENTENCES[7:10], SENTENCES[11:]]
        calls = [Sample(**tokenizer(each, padding=True, return_tensors="pt")) for each in batches]
    else:
        calls = [models.tokens(*shape, "cpu") for shape in [(1, 4), (6, 40), (3, 19), (1, 23)]]
    return from_hub(kind, name, pretrained), calls[:2], calls[2:]


def vit(pretrained):
    module = from_hub("ViTForImageClassification", "google/vit-base-patch16-224", pretrained)
    calls = [Sample(photos(*each, 224, 224) * 2 - 1) for each in [(0, 1), (1, 3), (4, 2)]]
    return module, calls[:2], calls[2:]


def detr(pretrained):
    backbone = (
        {}
        if pretrained
        else {"backbone_config": transformers.ResNetConfig(out_features=["stage4"])}
    )
    module = from_hub("DetrForObjectDetection", "facebook/detr-resnet-50", pretrained, **backbone)
    shapes = [(0, 1, 256, 256), (1, 2, 384, 416), (3, 1, 300, 400)]
    calls = [Sample(normalized(photos(*shape))) for shape in shapes]
    return module, calls[:2], calls[2:]


def whisper(pretrained):
    module = from_hub("WhisperForConditionalGeneration", "openai/whisper-tiny", pretrained)

    def call(batch, length, pitch):
        seconds = torch.arange(48000) / 16000
        sound = [torch.sin(pitch * (1 + row) * seconds**2).numpy() for row in range(batch)]
        features = transformers.WhisperFeatureExtractor()(
            sound, sampling_rate=16000, return_tensors="pt"
        )
        return Sample(**features, decoder_input_ids=torch.randint(20000, (batch, length)))

    return module, [call(1, 2, 900), call(3, 20, 500)], [call(2, 9, 700)]


DETECTORS = {
    "Faster R-CNN": "fasterrcnn_resnet50_fpn",
    "Mask R-CNN": "maskrcnn_resnet50_fpn",
    "RetinaNet": "retinanet_resnet50_fpn",
    "SSD": "ssd300_vgg16",
}
ZOO = {
    **{title: partial(detector, name, False) for title, name in DETECTORS.items()},
    **{f"{title}, scripted": partial(detector, name, True) for title, name in DETECTORS.items()},
    "DeepLabV3": partial(torchvision_model, partial(models.detector, "deeplabv3_resnet50")),
    "EfficientNet": partial(torchvision_model, partial(models.vision, "efficientnet_b0")),
    "LSTM tagger": tagger,
    "BERT": partial(text_model, "BertModel", "google-bert/bert-base-uncased"),
    "GPT-2": partial(text_model, "GPT2LMHeadModel", "openai-community/gpt2"),
    "ViT": vit,
    "DETR": detr,
    "Whisper": whisper,
}


def detection_error(actual, expected):
    """The error over boxes matched by place, and the share of boxes without a match."""
    [ours], [theirs] = (each[1] if isinstance(each, tuple) else each for each in (actual, expected))
    if not len(ours["boxes"]) or not len(theirs["boxes"]):
        return math.inf, 1.0
    gaps = torch.cdist(theirs["boxes"], ours["boxes"], p=math.inf)
    gaps, twins = (gaps + 1e3 * (theirs["labels"][:, None] != ours["labels"])).min(1)
    found = gaps < 2  # pixels
    # A mask is pasted at whole pixels, so it may move by one when its box barely does.
    whole = (theirs["boxes"].long() == ours["boxes"][twins].long()).all(1) & found
    keep = {key: whole if key == "masks" else found for key in theirs}
    error = max(relative_error(ours[key][twins][keep[key]], theirs[key][keep[key]]) for key in keep)
    return error, 1 - found.sum().item() / max(len(ours["boxes"]), len(theirs["boxes"]))


def difference(actual, expected, is_detector):
    return (
        detection_error(actual, expected) if is_detector else (compare(actual, expected).error, 0)
    )


def tf32_error(module, calls, is_detector):
    """How far Torch's default is from its own fp32. Two roundings can be twice as far apart."""
    if not next(module.parameters()).is_cuda:
        return 0.0
    rounded = [module(*call.args, **call.kwargs) for call in calls]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = [module(*call.args, **call.kwargs) for call in calls]
    error = max(difference(*pair, is_detector)[0] for pair in zip(rounded, exact))
    print(f"Torch in TF32 is off its own fp32 by {error:.1e}", file=sys.stderr)
    return error


def _recurrent_flops(kind, source, state, weights, *rest, **more):
    return 2 * source[0] * source[1] * sum(map(math.prod, weights))


def flops_in_torch(function, call):
    """Fused library ops hide their FLOPs from the counter, so they are switched off."""
    counter = FlopCounterMode(
        display=False, custom_mapping={torch.ops.blade_opt.recurrent: _recurrent_flops}
    )
    libraries = (
        torch.backends.mkldnn.flags(enabled=False),
        torch.backends.cudnn.flags(enabled=False),
    )
    with counter, sdpa_kernel(SDPBackend.MATH), libraries[0], libraries[1]:
        function(*call.args, **call.kwargs)
    return counter.get_total_flops()


@torch.no_grad()
def try_model(name, device, pretrained):
    torch.manual_seed(0)
    module, samples, unseen = ZOO[name](pretrained)
    module.to(device)
    for call in (*samples, *unseen):
        moved = tree_map_only(torch.Tensor, lambda t: t.to(device), (call.args, call.kwargs))
        call.args, call.kwargs = moved
    start, is_detector = time.perf_counter(), name.split(",")[0] in DETECTORS
    if device == "cuda":  # TensorRT compiles for each hot shape and engine, so have fewer of both
        samples = samples[:1] * 4 + samples
    fewest = 3 if device == "cuda" and is_detector else 1
    options = {"backend": BACKENDS[device], "min_block_size": fewest, "cache_limit": 0}
    fast = blade_opt.optimize(module, samples, **options)
    seconds, error, unmatched = time.perf_counter() - start, 0.0, 0.0
    for call in unseen:
        actual, expected = (each(*call.args, **call.kwargs) for each in (fast, module))
        found = difference(actual, expected, is_detector)
        error, unmatched = max(error, found[0]), max(unmatched, found[1])
    report = blade_opt.report(fast)
    for stretch in session_of(fast).stretches:  # a replay would hide Torch's ops from the counter
        stretch.stop_replaying()
    share = 1 - flops_in_torch(fast, unseen[0]) / flops_in_torch(module, unseen[0])
    limit = max(TOLERANCE[device], 2 * tf32_error(module, unseen, is_detector))
    good = error <= limit and unmatched <= MOST_UNMATCHED and share >= LEAST_SHARE
    engines = len(report.to_dict()["clusters"])
    swapped = f", {unmatched:.0%} of boxes swapped" if unmatched else ""
    print(
        f"| {name} | {error:.0e}{swapped} | {engines} | {share:.1%} | {seconds:.0f} |", flush=True
    )
    if not good:
        print(report, file=sys.stderr, flush=True)
    return good


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(ZOO), help=", ".join(ZOO))
    parser.add_argument("--device", default="cpu", choices=BACKENDS)
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| Model | Error | Engines | FLOPs in engines | Prepare s |\n|---|---|---|---|---|")
    failed = [
        n for n in options.models if not try_model(n, options.device, not options.random_weights)
    ]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
