"""Why a fitted lens cannot be trusted. Each function gives a status, or None."""

from scipy.stats import chi2
from torch.special import ndtri

from sbi_lens.imaging.data.cutout import Cutout, Unfit
from sbi_lens.imaging.fit.coordinates import within_limits
from sbi_lens.imaging.fit.refine import Model
from sbi_lens.imaging.fit.target import PixelTarget
from sbi_lens.imaging.model.scene import point
from sbi_lens.imaging.model.scene_prior import ScenePrior
from sbi_lens.inference.least_squares import Mode
from sbi_lens.runtime.columns import Columns

NO_QUASAR, NO_ARCS = "no quasar images found", "no arcs found"
NO_QUASAR_FOUND = f"{NO_QUASAR}. If the source is a galaxy, say so in column source_type"
CANNOT_MAKE = "a power law with shear cannot make these images"
_DEEPER = "Try a deeper or a bluer image"
_SIMPLE = "Check the PSF, and mask what Sersic light cannot fit"
_FAINTEST_ARCS, _MOST_UNSURE = 15.0, 0.1  # signal to noise; the Einstein radius's relative error
_RARE = 1e-6  # a good lens fails any one test this seldom
_ODD = 1e-3
_BEYOND_LIMIT, _PRIOR_TAIL = 4.0, 5.0  # sigma
_LEAST_EFFECTIVE_SHARE = 0.5
_CONSTRAINTS = {
    **dict.fromkeys(("rays", "positions"), CANNOT_MAKE),
    "fluxes": "the images' fluxes are far from their magnifications",
}


def stop_at(fault: str | None) -> None:
    if fault:
        raise Unfit(fault)


def pixel_fault(model: Model, allowed: float) -> str | None:
    if (misfit := model.misfit(allowed)) is not None:
        return f"poor fit: chi2 is {misfit:.2f} a pixel. {_SIMPLE}"
    return None


def arc_fault(cutout: Cutout, best: Columns, scenes: Columns) -> str | None:
    """For a lens with no quasar. Its source can also soak up what is left of the lens's light."""
    arcs = cutout.camera.parts({k: v.float() for k, v in within_limits(best).items()})[0, 1]
    far = (cutout.grid - point(best, "center")).abs() > 0.5 * best["theta_e"]
    unsure = scenes["theta_e"].std() / best["theta_e"]
    if not ((arcs / cutout.noise)[far].norm() > _FAINTEST_ARCS and unsure < _MOST_UNSURE):
        return f"{NO_ARCS}. {_DEEPER}"
    return (
        f"{NO_ARCS}: the source has one image. {_DEEPER}" if best["image_x"].shape[1] < 2 else None
    )


def count_fault(excess: float) -> str | None:
    """`excess` is the share of draws that predict images which were not found."""
    return (
        "poor fit: the lens predicts more images than were found. Check the mask"
        if excess == 1
        else None
    )


def constraint_fault(target: PixelTarget, mode: Mode) -> str | None:
    terms = target.terms(mode.point[None])
    for name, status in _CONSTRAINTS.items():
        if name in terms and _is_rare(float(terms[name].square().sum()), terms[name].numel()):
            return f"poor fit: {status}. Look for a satellite"
    return None


def odd_fluxes(model: Model) -> bool:
    pulls = model.target.terms(model.mode.point[None])["fluxes"]
    return _is_rare(float(pulls.square().sum()), pulls.numel(), _ODD)


def delay_fault(without: Mode, with_delays: Mode) -> str | None:
    """Ratios of delays that the model cannot meet, or only by straining, raise its chi2."""
    ratios = len(with_delays.residuals) - len(without.residuals) - 1
    if ratios and _is_rare(with_delays.chi2 - without.chi2, ratios + 1):
        return "delays disagree: their ratios do not fit the model. Check their labels"
    return None


def _is_rare(value: float, freedom: int, chance: float = _RARE) -> bool:
    return not chi2.sf(value, freedom) > chance


def coverage_fault(cutout: Cutout, scene: Columns) -> str | None:
    rows, columns = cutout.image.shape
    for image in point(scene, "image")[0].tolist():
        row, column = cutout.place_of(image)
        if not (0 <= row <= rows - 1 and 0 <= column <= columns - 1):
            return "cutout too small: an image lies outside it. Cut a larger one"
    return None


def prior_fault(prior: ScenePrior, best: Columns, scenes: Columns) -> str | None:
    """`scenes` are draws that the prior's limits have not been applied to."""
    given, outside = prior.as_given(scenes), []
    wanted, held = prior.as_given(best), prior.as_given(within_limits(best))
    for name, distribution in prior.independent.free.items():
        if name not in given:  # flexible light has no Sersic parameters
            continue
        values, (low, high) = given[name], distribution.bounds
        middle, sigma = values.median(), values.std()
        # Past what can be rendered, the pixels stop pulling and the spread means nothing.
        runaway = (wanted[name] - held[name]).abs() > 1e-9
        beyond = runaway or max(low - middle, middle - high) > _BEYOND_LIMIT * sigma
        # Near a limit the prior's tail is thin without being unlikely.
        tail = (
            low + sigma < middle < high - sigma
            and ndtri(distribution.cdf(middle)).abs() > _PRIOR_TAIL
        )
        outside += [f"{name} = {middle:.3g}"] * bool(beyond or tail)
    return f"outside the prior: {', '.join(outside)}. Widen it under [prior]" if outside else None


def sampling_fault(effective: float, wanted: int) -> str | None:
    if effective < _LEAST_EFFECTIVE_SHARE * wanted:
        return (
            f"not converged: {effective:.0f} effective draws. Widen the prior, or raise max_renders"
        )
    return None
