"""The kinds of analysis. A new one needs a config, an `Analysis`, and an experiment for `run`."""

from typing import Any

from sbi_lens.analyses.analysis import Analysis
from sbi_lens.analyses.catalogues.analysis import CatalogueAnalysis
from sbi_lens.analyses.custom.analysis import CustomAnalysis
from sbi_lens.analyses.images.analysis import ImageAnalysis
from sbi_lens.analyses.loading import AnyConfig

_KINDS: dict[str, Any] = {
    "catalogues": CatalogueAnalysis,
    "images": ImageAnalysis,
    "custom": CustomAnalysis,
}


def analysis_of(config: AnyConfig) -> Analysis[Any]:
    return _KINDS[config.kind](config)
