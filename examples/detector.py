"""Finding objects in photos of several sizes with DETR: python examples/detector.py

Needs timm and scikit-image, whose sample photos it uses.
"""

import torch
from skimage import data
from transformers import AutoImageProcessor, AutoModelForObjectDetection

import blade_opt

NAME = "facebook/detr-resnet-50"
device = "cuda" if torch.cuda.is_available() else "cpu"
processor = AutoImageProcessor.from_pretrained(
    NAME, size={"shortest_edge": 192, "longest_edge": 320}
)
model = AutoModelForObjectDetection.from_pretrained(NAME).to(device)


def prepare(photo):
    return processor(photo, return_tensors="pt").to(device)


# A square photo and a wide one: every width between them is prepared too.
samples = [prepare(data.astronaut()), prepare(data.coffee())]
# On a CPU, auto would also try Inductor, which compiles for minutes.
fast = blade_opt.optimize(model, samples, backend="auto" if device == "cuda" else "onnxruntime")

photo = data.chelsea()[:, :400]
for name, detector in (("Torch", model), ("blade_opt", fast)):
    with torch.no_grad():
        outputs = detector(**prepare(photo))
    [found] = processor.post_process_object_detection(outputs, 0.8, [photo.shape[:2]])
    for label, score, box in zip(found["labels"].tolist(), found["scores"], found["boxes"]):
        print(f"{name}: {model.config.id2label[label]} {score:.3f} at {box.round().tolist()}")
print(blade_opt.report(fast))
