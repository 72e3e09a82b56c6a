"""Which pixels a mask keeps. Tools disagree on whether to mark the good or the bad."""

import numpy as np
from scipy.ndimage import binary_dilation, label

from sbi_lens.errors import InputError
from sbi_lens.io.fits_files import FLAGS
from sbi_lens.io.frames import Frame

_CENTRE, _CLEAR_MAJORITY = 1.5, 0.6  # arcsec, and a share of the pixels within it
# The planes of Rubin's and HSC's masks that spoil a pixel. The others only describe it.
_BAD_PLANES = ("BAD", "SAT", "INTRP", "CR", "NO_DATA", "SUSPECT", "CROSSTALK", "UNMASKEDNAN")
_REMEDY = "Say which it marks in column mask_marks, as good or bad"


def kept_by(mask: Frame, pixel_scale: float, marks: str) -> np.ndarray:
    """`marks` is "good" or "bad" where the catalogue says what a value other than 0 means."""
    values, known = np.nan_to_num(mask.pixels), np.isfinite(mask.pixels)
    y, x = ((np.arange(n) - (n - 1) / 2) ** 2 for n in values.shape)
    centre = x < (_CENTRE / pixel_scale) ** 2 - y[:, None]
    planes = {key[3:]: mask.header[key] for key in mask.header if key.startswith("MP_")}
    if marks:
        return known & ((values != 0) == (marks == "good"))
    if planes:
        bad = sum(1 << int(bit) for name, bit in planes.items() if name in _BAD_PLANES)
        return known & (values.astype(np.int64) & bad == 0)
    if mask.kind in FLAGS:
        return known & (values == 0)
    if _holds_bits(values):
        return known & _without_bad_bits(values.astype(np.int64), centre)
    return known & _around_the_lens(values != 0, centre, mask)


def _holds_bits(values: np.ndarray) -> bool:
    levels = np.unique(values[values != 0]) if values.max() > 1 or values.min() < 0 else np.ones(1)
    whole = len(levels) > 0 and (levels == levels.round()).all()
    one_bit = len(levels) == 1 and levels[0] > 1 and np.log2(levels[0]).is_integer()
    return bool(whole and (len(levels) > 1 or one_bit))


def _without_bad_bits(bits: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """A bit that is set all over the lens marks a detection, and no defect."""
    flags = [bits & (1 << n) != 0 for n in range(32)]
    return ~np.any([flag & (flag[centre].mean() < 0.25) for flag in flags], axis=0)


def _around_the_lens(marked: np.ndarray, centre: np.ndarray, mask: Frame) -> np.ndarray:
    """The lens itself is mostly kept."""
    share = marked[centre].mean()
    if max(share, 1 - share) < _CLEAR_MAJORITY:
        raise InputError(
            f"{mask.path} marks {share:.0%} of the centre, so it is unclear whether it marks good "
            f"or bad pixels. {_REMEDY}."
        )
    kept = marked == (share > 0.5)
    if kept.mean() < 0.5 and _in_patches(kept):
        raise InputError(
            f"{mask.path} sets apart the centre and some patches far from it, so it is unclear "
            f"whether those are the good or the bad pixels. {_REMEDY}."
        )
    return kept


def _in_patches(kept: np.ndarray) -> bool:
    return label(kept)[1] > 1 and label(binary_dilation(kept, iterations=3))[1] > 1
