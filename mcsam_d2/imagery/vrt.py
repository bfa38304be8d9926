"""A VRT mosaic, written again without anything that could make GDAL fetch an address or run code."""

from pathlib import Path
from xml.etree import ElementTree

from mcsam_d2.imagery.faults import unreadable

_MOST_BYTES = 256 << 20
_KEPT = {
    *("VRTDataset", "SRS", "GeoTransform", "GCPList", "GCP", "VRTRasterBand", "MaskBand"),
    *("ColorInterp", "ColorTable", "Entry", "NoDataValue", "HideNoDataValue"),
    *("SimpleSource", "ComplexSource", "AveragedSource", "SourceFilename", "SourceBand", "SourceProperties"),
    *("SrcRect", "DstRect", "NODATA", "UseMaskBand", "ColorTableComponent", "LUT"),
    *("ScaleOffset", "ScaleRatio", "Exponent", "SrcMin", "SrcMax", "DstMin", "DstMax"),
}
_DROPPED = {  # They do not bear on the pixels.
    *("Metadata", "Description", "Histograms", "Overview", "OverviewList", "CategoryNames"),
    *("GDALRasterAttributeTable", "UnitType", "Offset", "Scale", "OpenOptions"),
}
# GDAL takes an attribute for an element of the same name, so these are listed too.
_ATTRIBUTES = {
    *("rasterXSize", "rasterYSize", "dataType", "band", "blockXSize", "blockYSize", "resampling"),
    *("RasterXSize", "RasterYSize", "DataType", "BlockXSize", "BlockYSize", "xOff", "yOff", "xSize", "ySize"),
    *("dataAxisToSRSAxisMapping", "coordinateEpoch", "Projection", "Id", "Info", "Pixel", "Line", "X", "Y", "Z"),
    *("c1", "c2", "c3", "c4"),
}
_REMEDY = "Make it with gdalbuildvrt from files on this machine, or convert it with gdal_translate."


def is_vrt(path: Path) -> bool:
    return path.suffix.lower() == ".vrt"


def plain_vrt(path: Path) -> tuple[bytes, tuple[Path, ...]]:
    """The mosaic's XML with absolute paths, and the files that it names. They exist, but are not opened."""
    if path.stat().st_size > _MOST_BYTES:
        raise unreadable(path, f"it is larger than {_MOST_BYTES >> 20} MB", "Split the mosaic.")
    try:
        root = ElementTree.parse(path).getroot()
    except ElementTree.ParseError as error:
        raise unreadable(path, f"it is not valid XML: {error}") from error
    sources = []
    for element in root.iter():
        kind = element.get("subClass", "VRTSourcedRasterBand")
        if element.tag not in _KEPT or kind != "VRTSourcedRasterBand":
            cause = f"it uses {element.get('subClass', element.tag)}, and only plain mosaics are read"
            raise unreadable(path, cause, _REMEDY)
        if element.tag == "SourceFilename":
            name = (element.text or "").strip()
            source = (path.resolve().parent / name if element.get("relativeToVRT") == "1" else Path(name)).absolute()
            if "<" in str(source) or not source.is_file():
                raise unreadable(path, f"its source {name[:200]} is no file on this machine", _REMEDY)
            element.text = str(source)
            sources.append(source)
        element[:] = [child for child in element if child.tag not in _DROPPED]
        element.attrib = {name: value for name, value in element.items() if name in _ATTRIBUTES}
    return ElementTree.tostring(root, encoding="unicode").encode(), tuple(dict.fromkeys(sources))
