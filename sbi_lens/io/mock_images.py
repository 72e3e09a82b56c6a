"""The simulator that a config's or a store's settings describe."""

from typing import Any

from sbi_lens.imaging.mocks.realistic import RealisticSimulator
from sbi_lens.imaging.mocks.simulator import ImageSimulator


def image_simulator(settings: dict[str, Any], renders: bool = True) -> ImageSimulator:
    """Only one that `renders` needs the files of any source images."""
    if "realism" not in settings:
        return ImageSimulator(**settings)
    simulator = RealisticSimulator(**settings)
    if not (renders and simulator.realism.source_images):
        return simulator
    from sbi_lens.io.source_images import read_source_images

    images, checksum = read_source_images(simulator.realism.source_images)
    return simulator.model_copy(update={"images": images, "images_crc32": checksum})
