"""Construction of optimizers by name."""

import warnings
from typing import Any

from torch.optim import AdamW, Optimizer

from clipld.errors import InputError, summarize_error


def build_optimizer(opt: str, groups: list[dict[str, Any]], **options: Any) -> Optimizer:
    name = str(opt).lower()
    if name != "adamw" and not name.startswith("timm/"):
        raise InputError(f"opt must be adamw or timm/<name>, such as timm/lamb, not {opt!r}.")
    try:
        if name == "adamw":
            devices = {p.device.type for group in groups for p in group["params"]}
            if devices <= {"cpu", "cuda"} and not {"foreach", "differentiable"} & options.keys():
                options.setdefault("fused", True)
            return AdamW(groups, **options)
        from timm.optim import create_optimizer_v2  # imported lazily: it takes seconds

        optimizer = create_optimizer_v2(groups, name.removeprefix("timm/"), **options)
    except (TypeError, ValueError, ImportError, AssertionError) as error:
        raise InputError(
            f"opt {opt} could not be created: {summarize_error(error)}. Check its options"
            + ("." if name == "adamw" else ", and its name in timm.optim.list_optimizers().")
        ) from error
    for option in ("betas", "eps", "momentum"):  # timm drops these silently
        if option in options and not any(key.startswith(option[:4]) for key in optimizer.defaults):
            warnings.warn(f"{name} has no {option} option, so it is ignored.", stacklevel=3)
    return optimizer
