"""The training loop that every model here shares."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch


def _orthogonalized(update: torch.Tensor) -> torch.Tensor:
    """Muon's Newton-Schulz iteration, scaled to the size of a typical Adam update."""
    matrix = update.flatten(1).bfloat16()
    tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if tall else matrix).contiguous()
    x = x / (x.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.addmm(x, polynomial, x, beta=3.4445)
    scale: float = 0.2 * x.shape[1] ** 0.5
    return (x.T if tall else x).reshape(update.shape) * scale


def fit(
    name: str,
    parameters: Iterable[torch.nn.Parameter],
    loss_at: Callable[[int], torch.Tensor],
    steps: int,
    rate: float,
) -> None:
    """Minimizes `loss_at(step)`, with Muon for matrices and filters and Adam for vectors.

    Muon needs far fewer steps than Adam. `torch.optim.Muon` does not take convolution filters.
    """
    trained = [p for p in parameters if p.requires_grad]
    momenta = {p: torch.zeros_like(p) for p in trained if p.ndim > 1}
    vectors = [p for p in trained if p.ndim <= 1]
    adam = torch.optim.Adam([{"params": vectors}], betas=(0.9, 0.99), fused=True)
    start, losses = time.monotonic(), []
    for step in range(steps):
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_at(step)
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        rate_now = rate * min((step + 1) / 30, 1.0, (1 - step / steps) / 0.7)
        adam.param_groups[0]["lr"] = rate_now
        adam.step()
        adam.zero_grad()
        for parameter, momentum in momenta.items():
            if (gradient := parameter.grad) is not None:
                update = gradient.lerp(momentum.lerp_(gradient, 0.1), 0.9)
                parameter.data.mul_(1 - 0.02 * rate_now)
                parameter.data.sub_(_orthogonalized(update), alpha=rate_now)
                parameter.grad = None
        losses.append(loss.item())
        if len(losses) >= steps / 10 or step + 1 == steps:
            mean, seconds = sum(losses) / len(losses), time.monotonic() - start
            print(f"{name} {step + 1}/{steps}: loss {mean:.4f}, {seconds:.0f} s", flush=True)
            losses.clear()


def save(model: Any, folder: Path) -> None:
    model.to(torch.bfloat16).save_pretrained(folder)
