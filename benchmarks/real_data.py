"""Real inputs that need no download: scikit-image's photographs, and English sentences."""

import torch
from skimage import data
from torch.nn import functional as F

_PHOTOS = ("astronaut", "chelsea", "coffee", "rocket", "immunohistochemistry", "hubble_deep_field")
SENTENCES = [
    "Rain is expected.",
    "The night train to Vienna leaves from platform nine.",
    "She fixed the leak before the plumber had even answered the phone.",
    "Why do cats purr?",
    "Prices rose for the third month in a row, driven mostly by rent, fuel and fresh vegetables.",
    "Please send me the signed contract by Friday.",
    "After a long argument about the budget, which lasted well past midnight, the council agreed "
    "to repair the old bridge first and to put off the new library until the following spring.",
    "The bakery sold out of rye bread.",
    "Nobody at the station could say when the next bus would come, so we decided to walk.",
    "Stop.",
    "A small brown dog is chasing seagulls along the beach.",
    "The patient was told to rest, drink plenty of water and come back if the fever held.",
]


def photos(first: int, count: int, height: int, width: int) -> torch.Tensor:
    """A batch with values from 0 to 1."""
    names = [_PHOTOS[index % len(_PHOTOS)] for index in range(first, first + count)]
    images = [
        torch.from_numpy(getattr(data, name)()).permute(2, 0, 1)[None] / 255 for name in names
    ]
    resized = [
        F.interpolate(image, (height, width), mode="bilinear", antialias=True) for image in images
    ]
    return torch.cat(resized).contiguous()


def normalized(images: torch.Tensor) -> torch.Tensor:
    mean, spread = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (images - mean) / spread
