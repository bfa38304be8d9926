"""What differs between the benchmarks' ways of scoring."""

from dataclasses import dataclass, replace

from mcsam_d2.data.catalog import Dataset

_ANY_SIDE_PX = 1e5


@dataclass(frozen=True)
class Protocol:
    name: str
    max_detections: int | None  # Of one class in one image.
    edges_px: tuple[float, float, float] = (0, 32, 96)  # The sides at which small, medium and large squares begin.

    def area_ranges(self) -> list[list[float]]:
        """For all, small, medium and large objects."""
        sides = [(0, _ANY_SIDE_PX), *zip(self.edges_px, (*self.edges_px[1:], _ANY_SIDE_PX), strict=True)]
        return [[low**2, high**2] for low, high in sides]


PROTOCOLS = {
    "coco": Protocol("coco", 100),
    "isaid": Protocol("isaid", 1000, (10, 144, 512)),
    "cityscapes": Protocol("cityscapes", None),
    "scene": Protocol("scene", None),  # COCO's, without a limit.
}


def protocol_for(dataset: Dataset, name: str = "auto", max_detections: int = 0) -> Protocol:
    """The name "auto" follows the data set, and a limit under 1 the protocol."""
    protocol = PROTOCOLS[dataset.protocol if name == "auto" else name]
    return replace(protocol, max_detections=max(max_detections, 0) or protocol.max_detections)
