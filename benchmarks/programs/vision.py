"""Classifying, segmenting and detecting, with models from torchvision and timm."""

from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from benchmarks.programs.program import Setup, Step, adamw, sgd, then_empty_cache, training

TORCHVISION = ("torchvision.models",)
TIMM = ("timm",)


def _classifier(setup: Setup, model: nn.Module, optimizer: Any, batch: int, side: int) -> Step:
    batch = setup.size(batch)

    @setup.autocast()
    def loss() -> torch.Tensor:
        return cross_entropy(model(setup.floats(batch, 3, side, side)), setup.integers(1000, batch))

    return training(loss, optimizer)


def resnet_epochs(setup: Setup) -> Step:
    """A step is a short epoch: two batches, a smaller last one, then an evaluation in float32."""
    from torchvision.models import resnet50

    model, side = resnet50(), setup.size(176, 64)
    optimizer = sgd(model.parameters())
    batches = [_classifier(setup, model, optimizer, batch, side) for batch in (64, 64, 23)]

    def epoch() -> float:
        model.train()
        for train in batches:
            train()
        model.eval()
        with torch.no_grad():
            return float(model(setup.floats(setup.size(128), 3, side, side)).mean())

    return epoch


def resnet_huge_batch(setup: Setup) -> Step:
    from torchvision.models import resnet18

    model = resnet18()
    return _classifier(setup, model, sgd(model.parameters()), 8192, 64)


def convnext(setup: Setup) -> Step:
    import timm

    model = timm.create_model("convnext_tiny")
    return _classifier(setup, model, adamw(model.parameters()), 64, setup.size(224, 64))


def vit_emptying(setup: Setup) -> Step:
    import timm

    model = timm.create_model("vit_base_patch16_224", depth=setup.size(12))
    return then_empty_cache(_classifier(setup, model, adamw(model.parameters()), 64, 224))


def deeplab_emptying(setup: Setup) -> Step:
    from torchvision.models.segmentation import deeplabv3_resnet50

    model = deeplabv3_resnet50(weights_backbone=None, num_classes=21)
    batch, side = setup.size(8), setup.size(384, 64)

    @setup.autocast()
    def loss() -> torch.Tensor:
        scores = model(setup.floats(batch, 3, side, side))["out"]
        return cross_entropy(scores, setup.integers(21, batch, side, side))

    return then_empty_cache(training(loss, sgd(model.parameters())))


def _detector(setup: Setup, make: Any, **options: int) -> Step:
    """Images have two shapes, so that cuDNN soon has a plan for each, and 1 to 20 objects."""
    short = setup.size(512, 64)
    model = make(weights_backbone=None, min_size=short, max_size=2 * short, **options)

    def objects() -> dict[str, torch.Tensor]:
        count = setup.shapes.randint(1, 20)
        corners = setup.integers(short // 2, count, 2)
        boxes = torch.cat([corners, corners + 8 + setup.integers(short // 3, count, 2)], 1)
        return {"boxes": boxes.float(), "labels": 1 + setup.integers(90, count)}

    def loss() -> torch.Tensor:
        width = setup.shapes.choice([short, short * 3 // 2])
        images = [setup.floats(3, short, width) for _ in range(2)]
        losses = model(images, [objects() for _ in images])
        return torch.stack(list(losses.values())).sum()

    return training(loss, sgd(model.parameters()))


def faster_rcnn(setup: Setup) -> Step:
    from torchvision.models.detection import fasterrcnn_resnet50_fpn

    return _detector(setup, fasterrcnn_resnet50_fpn, box_batch_size_per_image=setup.size(512, 16))


def retinanet(setup: Setup) -> Step:
    from torchvision.models.detection import retinanet_resnet50_fpn

    return _detector(setup, retinanet_resnet50_fpn)
