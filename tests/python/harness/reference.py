"""The reference: a deck run by transformers and torch.optim. Importing this imports torch."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

from harness.launch import is_cuda_build
from harness.muon import muon_step
from harness.runs import Run, Settings, Tensors
from harness.token_files import read_megatron

torch.set_num_threads(1)
transformers.logging.disable_progress_bar()

Batch = tuple[torch.Tensor, torch.Tensor]  # Inputs, and the label of each.

# weft's documented defaults, which the comparisons thus check too.
_DEFAULTS = {
    "optimizer.name": "adamw",
    "optimizer.min-lr": 0,
    "optimizer.warmup-steps": 0,
    "optimizer.beta1": 0.9,
    "optimizer.beta2": 0.95,
    "optimizer.eps": 1e-8,
    "optimizer.momentum": 0,
    "optimizer.weight-decay": 0.1,
    "optimizer.clip-norm": 1,
    "optimizer.loss-scale": 65536,
}
_LOW_PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class Reference:
    losses: list[float] = field(default_factory=list)
    grad_norms: list[float] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    gradients: Tensors = field(default_factory=dict)  # Of the first step, after clipping.
    groups: dict[str, Tensors] = field(default_factory=dict)  # At the end, as in a checkpoint.


def load(folder: Path, device: str = "cpu") -> Any:
    """The model in fp32, without dropout."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if getattr(model.config, "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # The default one ignores the cap.
    model.set_experts_implementation("eager")  # The default one needs aligned widths.
    return model.to(device).eval()


def round_residual_stream(model: Any) -> None:
    """Keeps the sum between blocks in bf16, as benchmarks/torch_baseline.py does.

    Autocast alone leaves it in fp32, the type of the embedding. Norms still compute in fp32.
    """
    for module in model.modules():
        if isinstance(module, transformers.GradientCheckpointingLayer):
            module.register_forward_pre_hook(lambda _, x: (x[0].bfloat16(), *x[1:]))
        elif type(module).__name__.endswith("Norm"):
            module.register_forward_pre_hook(lambda _, x: x[0].float())


def batches_in_order(prefix: Path, samples: int, length: int) -> Iterator[Batch]:
    """The batches of data.shuffle=false, until the stream would start again."""
    stream = torch.cat([torch.tensor(part.astype("int64")) for part in read_megatron(prefix)])
    for span in stream.unfold(0, samples * length + 1, samples * length):
        yield span[:-1].view(samples, length), span[1:].view(samples, length)


def loss_of(model: Any, batch: Batch, precision: str = "fp32") -> torch.Tensor:
    inputs, labels = (part.to(model.device) for part in batch)
    dtype = _LOW_PRECISIONS.get(precision)
    with torch.autocast(model.device.type, dtype, enabled=dtype is not None):
        logits = model(inputs, use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


class _MuonAndAdamW(torch.optim.Optimizer):
    def __init__(self, model: Any, settings: Settings) -> None:
        self.config = model.config.to_dict()
        self.matrices = {
            name: parameter
            for prefix, block in model.named_modules()
            if isinstance(block, transformers.GradientCheckpointingLayer)
            for name, parameter in block.named_parameters(prefix)
            if parameter.dim() == 2
        }
        self.options = {
            "weight_decay": settings["optimizer.weight-decay"],
            "momentum": settings["optimizer.momentum"] or 0.95,
        }
        super().__init__(self.matrices.values(), {})
        self.adamw = _make_optimizer(model, {**settings, "optimizer.name": "adamw"})
        taken = set(self.matrices.values())
        for group in self.adamw.param_groups:
            group["params"] = [p for p in group["params"] if p not in taken]
        self.param_groups += self.adamw.param_groups
        self.adamw.state = self.state

    def step(self, closure: Any = None) -> Any:
        self.adamw.step(closure)
        options = {"lr": self.param_groups[0]["lr"], **self.options}
        for name, matrix in self.matrices.items():
            buffer = self.state[matrix].setdefault("momentum_buffer", torch.zeros_like(matrix))
            muon_step(name, self.config, matrix, matrix.grad, buffer, **options)


def _make_optimizer(model: Any, settings: Settings) -> Any:
    if settings["optimizer.name"] == "muon":
        return _MuonAndAdamW(model, settings)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1]},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0},
    ]
    common = {"lr": settings["optimizer.lr"], "weight_decay": settings["optimizer.weight-decay"]}
    if settings["optimizer.name"] == "sgd":
        return torch.optim.SGD(groups, momentum=settings["optimizer.momentum"], **common)
    betas = settings["optimizer.beta1"], settings["optimizer.beta2"]
    return torch.optim.AdamW(groups, betas=betas, eps=settings["optimizer.eps"], **common)


def learning_rates(settings: Settings) -> list[float]:
    """weft's warm-up, which does not start at 0, and then the rates of transformers' scheduler."""
    settings = {**_DEFAULTS, **settings}
    peak, least = settings["optimizer.lr"], settings["optimizer.min-lr"]
    steps, warmup = settings["train.steps"], settings["optimizer.warmup-steps"]
    schedule = settings["optimizer.schedule"]
    decay = {"constant": 0, "wsd": settings.get("optimizer.decay-steps")}.get(
        schedule, steps - warmup
    )
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=peak)
    scheduler = transformers.get_wsd_schedule(
        optimizer,
        warmup,
        decay,
        steps,
        decay_type="cosine" if schedule == "cosine" else "linear",
        min_lr_ratio=least / peak if least else 0,
    )
    rates = []
    for step in range(1, steps + 1):
        rates.append(peak * step / warmup if step <= warmup else scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    return rates


def _array(tensor: torch.Tensor) -> Any:
    return tensor.detach().cpu().numpy().copy()


def _checkpoint_groups(model: Any, optimizer: Any) -> dict[str, Tensors]:
    groups: dict[str, Tensors] = {"model": {}}
    for name, parameter in model.named_parameters():
        groups["model"][name] = _array(parameter)
        for kind, state in optimizer.state[parameter].items():
            if kind != "step":
                groups.setdefault(f"optimizer/{kind}", {})[name] = _array(state)
    return groups


def train(
    run: Run,
    overrides: Settings | None = None,
    batches: Iterable[Batch] | None = None,
    bf16_residual: bool = False,
) -> Reference:
    """Does what the run's deck asks. bf16 and fp16 are autocast, on the device that weft uses."""
    settings = {**_DEFAULTS, **run.settings, **(overrides or {})}
    precision = settings["train.precision"]
    device = "cuda" if precision != "fp32" and is_cuda_build() else "cpu"
    model = load(settings["model.path"], device)
    if bf16_residual:
        round_residual_stream(model)
    optimizer = _make_optimizer(model, settings)
    scaler = torch.amp.GradScaler(
        device, settings["optimizer.loss-scale"], enabled=precision == "fp16"
    )
    if batches is None:
        shape = settings["train.global-batch"], settings["data.sequence-length"]
        batches = batches_in_order(settings["data.train"], *shape)

    result = Reference(rates=learning_rates(settings))
    for rate, batch in zip(result.rates, batches, strict=False):
        optimizer.zero_grad()
        loss = loss_of(model, batch, precision)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        limit = settings["optimizer.clip-norm"] or float("inf")
        result.grad_norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), limit).item())
        result.losses.append(loss.item())
        if not result.gradients:
            result.gradients = {name: _array(p.grad) for name, p in model.named_parameters()}
        for group in optimizer.param_groups:
            group["lr"] = rate
        scaler.step(optimizer)
        scaler.update()
    result.groups = _checkpoint_groups(model, optimizer)
    return result
