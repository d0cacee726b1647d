"""The options of `fill`: their validation, the generation methods that they allow, and the stored settings."""

from dataclasses import replace
from typing import Any

from siftlake.commands.models import FillOptions
from siftlake.errors import SiftlakeError, check_minimum, get_choice
from siftlake.pipelines.datasets.checkpoint_directory import check_training_options
from siftlake.synthetic.requests import CLASS_METHOD_NAMES, METHODS, RESTYLE_METHOD, GenerationMethod
from siftlake.tasks import TASK_SPECS

STORED_OPTIONS = (
    *("minutes", "per_class", "restyle", "strength", "steps", "size", "prompt"),
    *("share", "where", "label_set", "seed"),
)


def validate_fill_options(options: FillOptions) -> None:
    for flag, count in (("--per-class", options.per_class), ("--steps", options.steps)):
        if count is not None:
            check_minimum(flag, count, 1)
    for flag, fraction in (("--strength", options.strength), ("--share", options.share)):
        if fraction is not None and not 0 < fraction <= 1:
            raise SiftlakeError(f"{flag} must be above 0 and at most 1, not {fraction}.")
    if options.restyle and (options.method or options.per_class):
        raise SiftlakeError("--restyle generates one image per render. Omit --method and --per-class.")
    if options.method:
        method = get_choice("method", options.method, METHODS)
        if not method.uses_diffusion and _configures_diffusion(options):
            raise SiftlakeError(
                f"`{method.name}` uses no diffusion model. Omit --model, --strength, --steps and --size."
            )
    check_training_options(options.minutes, None, options.size, None, options.device, 1)


def list_candidate_methods(options: FillOptions, task: str) -> list[GenerationMethod]:
    """Return the methods that `options` allow for `task`. The first applies unless a trial prefers another."""
    is_spatial = TASK_SPECS[task].is_spatial
    if options.restyle:
        methods = [RESTYLE_METHOD]
    elif options.method or is_spatial:
        methods = [METHODS[options.method or "paste"]]
    else:
        methods = [METHODS[name] for name in CLASS_METHOD_NAMES]
        methods = [method for method in methods if method.uses_diffusion or not _configures_diffusion(options)]
    if is_spatial and not methods[0].keeps_geometry:
        raise SiftlakeError("Only paste, augment, inpaint and --restyle keep boxes and masks valid. Omit --method.")
    if methods[0].pastes and not is_spatial:
        raise SiftlakeError("`paste` needs boxes or masks, and this label set has class labels. Omit --method.")
    return [replace(method, strength=options.strength or method.strength) for method in methods]


def build_run_settings(options: FillOptions, model_name: str) -> dict[str, Any]:
    method_name = RESTYLE_METHOD.name if options.restyle else options.method
    return {"method": method_name, "model": model_name} | {name: getattr(options, name) for name in STORED_OPTIONS}


def _configures_diffusion(options: FillOptions) -> bool:
    return bool(options.model or options.strength or options.steps or options.size)
