"""The models of the quality benchmark. Each takes a factor on its script's learning rate."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import cross_entropy, interpolate, pad, softplus
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, LRScheduler, MultiStepLR

from examples import gpt, mnist

from .datasets import DISTILGPT2, NOISE_WIDTH

Batch = list[Tensor]


class Model(L.LightningModule):
    """Its `loss` and `scores` log nothing, so that they also serve runs that are played without a Trainer."""

    def loss(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def scores(self, batch: Batch) -> dict[str, Tensor]:
        return {"loss": self.loss(batch)}

    def training_step(self, batch: Batch) -> Tensor:
        return self.loss(batch)

    def validation_step(self, batch: Batch) -> None:
        self.log_dict(self.scores(batch), sync_dist=True)

    def scheduled(self, optimizer: Optimizer, schedule: Callable[[Optimizer, int], LRScheduler]) -> dict[str, Any]:
        scheduler = schedule(optimizer, int(self.trainer.estimated_stepping_batches))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def warm_up_and_decay(optimizer: Optimizer, steps: int) -> LRScheduler:
    return LambdaLR(optimizer, lambda step: min(20 * (step + 1) / steps, 1 - step / steps))


def _in_bfloat16(module: L.LightningModule) -> torch.autocast:
    """Only on a GPU. A CUDA graph cannot keep autocast's cache."""
    return torch.autocast("cuda", torch.bfloat16, enabled=module.device.type == "cuda", cache_enabled=False)


class GPT(gpt.GPT, Model):
    """The example's."""

    validation_step = Model.validation_step

    def __init__(self, factor: float, size: tuple[int, int, int] = (96, 2, 64), lr: float = 2e-3) -> None:
        super().__init__(*size)
        self.hparams.update(context=size[2], lr=lr * factor)


class LargeGPT(GPT):
    """It has 19M parameters. On a GPU its blocks are compiled."""

    def __init__(self, factor: float) -> None:
        super().__init__(factor, (512, 6, 256), 1e-3)

    def configure_model(self) -> None:
        for block in self.blocks[:-2] if torch.cuda.is_available() else ():
            block.compile(dynamic=False)

    def loss(self, batch: Batch) -> Tensor:
        with _in_bfloat16(self):
            return super().loss(batch)

    def scores(self, batch: Batch) -> dict[str, Tensor]:
        with torch.compiler.set_stance("force_eager"):
            return super().scores(batch)

    def configure_optimizers(self) -> Any:
        optimizer = AdamW(self.parameters(), self.hparams.lr, betas=(0.9, 0.95), fused=True)
        return self.scheduled(optimizer, warm_up_and_decay)


class MuonGPT(GPT):
    """It has two optimizers and no manual optimization, so it can only be played."""

    def configure_optimizers(self) -> Any:
        matrices = [each for each in self.blocks[:-2].parameters() if each.ndim == 2]
        others = [each for each in self.parameters() if all(each is not matrix for matrix in matrices)]
        muon = torch.optim.Muon(matrices, self.hparams.lr, weight_decay=0.01, adjust_lr_fn="match_rms_adamw")
        adam = AdamW(others, self.hparams.lr, betas=(0.9, 0.95))
        return [self.scheduled(optimizer, warm_up_and_decay) for optimizer in (muon, adam)]


class Tables(Model):
    """Predicts a byte from hashes of the one to four before it. Its embeddings are 96% of its parameters."""

    ROWS = 2**13
    WIDTH = 32

    def __init__(self, factor: float) -> None:
        super().__init__()
        self.lr = 5e-3 * factor
        self.tables = nn.ModuleList(nn.Embedding(self.ROWS, self.WIDTH) for _ in range(4))
        self.net = nn.Sequential(nn.Linear(4 * self.WIDTH, 128), nn.ReLU(), nn.Linear(128, 256))
        for table in self.tables:
            nn.init.normal_(table.weight, std=0.1)

    def loss(self, batch: Batch) -> Tensor:
        text = batch[0].long()
        hashes = torch.zeros_like(text[:, 4:])
        features = []
        for back, table in enumerate(self.tables, 1):
            hashes = (257 * hashes + text[:, 4 - back : -back]) % (self.ROWS - 1)
            features.append(table(hashes))
        return cross_entropy(self.net(torch.cat(features, -1)).flatten(0, 1), text[:, 4:].flatten())

    def configure_optimizers(self) -> Any:
        return self.scheduled(Adam(self.parameters(), self.lr), warm_up_and_decay)


class DistilGPT2(Model):
    """A fine-tune of Hugging Face's model. The score `prose` tells what it has forgotten."""

    LR = 1e-4

    def __init__(self, factor: float) -> None:
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.lr = self.LR * factor
        self.net = AutoModelForCausalLM.from_pretrained(DISTILGPT2, dtype=torch.float32).train()

    def loss(self, batch: Batch) -> Tensor:
        with _in_bfloat16(self):
            logits = self.net(batch[0], use_cache=False).logits
            return cross_entropy(logits[:, :-1].flatten(0, 1), batch[0][:, 1:].flatten())

    def scores(self, batch: Batch) -> dict[str, Tensor]:
        return {"loss": self.loss(batch), "prose": self.loss(batch[1:])}

    def configure_optimizers(self) -> Any:
        trained = [each for each in self.parameters() if each.requires_grad]
        return self.scheduled(AdamW(trained, self.lr, fused=True), warm_up_and_decay)


class Lora(DistilGPT2):
    LR = 1e-3

    def __init__(self, factor: float) -> None:
        from peft import LoraConfig, get_peft_model

        super().__init__(factor)
        adapters = LoraConfig(r=16, lora_alpha=16, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)
        self.net = get_peft_model(self.net, adapters)


class Classifier(Model):
    net: nn.Module

    def augmented(self, images: Tensor) -> Tensor:
        return images

    def loss(self, batch: Batch) -> Tensor:
        return cross_entropy(self.net(self.augmented(batch[0])), batch[1])

    def scores(self, batch: Batch) -> dict[str, Tensor]:
        logits = self.net(batch[0])
        return {"loss": cross_entropy(logits, batch[1]), "accuracy": (logits.argmax(1) == batch[1]).float().mean()}


class Convnet(Classifier):
    """The example's network, augmentation and recipe."""

    def __init__(self, factor: float) -> None:
        super().__init__()
        self.lr = 0.02 * factor
        self.net = mnist.Classifier(32).net

    def augmented(self, images: Tensor) -> Tensor:
        return mnist.warped(images)

    def configure_optimizers(self) -> Any:
        return self.scheduled(SGD(self.parameters(), self.lr, momentum=0.9, weight_decay=5e-4), CosineAnnealingLR)


def _convolution(before: int, after: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after)]


class _Residual(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.stride = after // before
        self.added_channels = after - before
        self.path = nn.Sequential(*_convolution(before, after, self.stride), nn.ReLU(), *_convolution(after, after))

    def forward(self, x: Tensor) -> Tensor:
        shortcut = pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, self.added_channels)) if self.added_channels else x
        return (self.path(x) + shortcut).relu()


class ResNet20(Classifier):
    """He et al.'s network and recipe for CIFAR-10: shifts and flips, and a rate of 0.1 that twice falls to a tenth."""

    def __init__(self, factor: float) -> None:
        super().__init__()
        self.lr = 0.1 * factor
        widths = [16] * 4 + [32] * 3 + [64] * 3
        blocks = map(_Residual, widths, widths[1:])
        head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)]
        self.net = nn.Sequential(*_convolution(1, 16), nn.ReLU(), *blocks, *head)

    def augmented(self, images: Tensor) -> Tensor:
        count = len(images)
        pixels = torch.arange(28, device=self.device)
        rows, columns = torch.randint(9, (2, count, 1), device=self.device) + pixels
        columns = torch.where(torch.rand(count, 1, device=self.device) < 0.5, columns, columns.flip(1))
        each = torch.arange(count, device=self.device)[:, None, None]
        return pad(images[:, 0], (4, 4, 4, 4))[each, rows[:, :, None], columns[:, None, :]][:, None]

    def configure_optimizers(self) -> Any:
        optimizer = SGD(self.parameters(), self.lr, momentum=0.9, weight_decay=1e-4)
        return self.scheduled(optimizer, lambda each, steps: MultiStepLR(each, [steps // 2, 3 * steps // 4]))


class _ImageNetSized(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return 4 * interpolate(images, size=64, mode="bilinear").expand(-1, 3, -1, -1) - 2


class ResNet18(Classifier):
    """A fine-tune of timm's model, which was pretrained on ImageNet. RESNET18 may name a copy of its weights."""

    def __init__(self, factor: float) -> None:
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file
        from torchvision.models import resnet18

        super().__init__()
        self.lr = 2e-4 * factor
        pretrained = resnet18()
        weights = os.environ.get("RESNET18") or hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
        pretrained.load_state_dict(load_file(weights))
        pretrained.fc = nn.Linear(512, 10)
        self.net = nn.Sequential(_ImageNetSized(), pretrained)

    def configure_optimizers(self) -> Any:
        return self.scheduled(AdamW(self.parameters(), self.lr), CosineAnnealingLR)


class Perceptron(Classifier):
    """With BatchNorm, weight decay and a warm-up it survives a rate that is far too high, and wanders widely at it."""

    def __init__(self, factor: float) -> None:
        super().__init__()
        self.lr = 0.02 * factor
        layers = [(nn.Linear(width, 96, bias=False), nn.BatchNorm1d(96), nn.ReLU()) for width in (784, 96)]
        self.net = nn.Sequential(nn.Flatten(), *layers[0], *layers[1], nn.Linear(96, 10))

    def configure_optimizers(self) -> Any:
        return self.scheduled(SGD(self.parameters(), self.lr, momentum=0.9, weight_decay=5e-4), warm_up_and_decay)


class GAN(Model):
    """Both networks step at once. Its score is the sliced Wasserstein distance between real and made images."""

    def __init__(self, factor: float) -> None:
        super().__init__()
        self.lr = 2e-4 * factor
        self.generator = self._perceptron(NOISE_WIDTH, 784).append(nn.Sigmoid())
        self.critic = self._perceptron(784, 1)

    @staticmethod
    def _perceptron(inputs: int, outputs: int) -> nn.Sequential:
        hidden = [nn.Linear(inputs, 256), nn.LeakyReLU(0.2), nn.Linear(256, 256), nn.LeakyReLU(0.2)]
        return nn.Sequential(*hidden, nn.Linear(256, outputs))

    def loss(self, batch: Batch) -> Tensor:
        real = batch[0]
        made = self.generator(batch[1])
        critics_loss = softplus(-self.critic(real)) + softplus(self.critic(made.detach()))
        held_still = {name: each.detach() for name, each in self.critic.named_parameters()}
        return critics_loss.mean() + softplus(-functional_call(self.critic, held_still, made)).mean()

    def scores(self, batch: Batch) -> dict[str, Tensor]:
        directions = torch.randn(784, 256, generator=torch.Generator().manual_seed(0)).to(self.device) / 28
        real, made = ((images @ directions).sort(0).values for images in (batch[0], self.generator(batch[1])))
        return {"loss": (real - made).abs().mean()}

    def configure_optimizers(self) -> Any:
        return self.scheduled(Adam(self.parameters(), self.lr, betas=(0.5, 0.999)), warm_up_and_decay)
