"""Small valid files, damaged at random: each gives sound records or an InputError."""

import base64
import copy
import json
import re
import tracemalloc
import zlib
from array import array
from contextlib import suppress
from functools import reduce
from itertools import pairwise
from operator import getitem
from string import ascii_lowercase

import cv2
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pycocotools import mask as coco_mask

from mcsam_d2.data.catalog import load_dataset, load_splits
from mcsam_d2.data.census import describe, take_census
from mcsam_d2.data.surveys.source import Source
from mcsam_d2.errors import InputError
from mcsam_d2.evaluation.results import read_results
from mcsam_d2.geo.layers import read_layer
from mcsam_d2.labels.runs import decode_counts
from mcsam_d2.labels.shapes import from_patch, to_patch, to_rle
from painted import UTM, paint, write_scene

pytestmark = pytest.mark.filterwarnings("ignore:.*geotransform")

# Each example overwrites the files of the last, so they can share a folder.
seeded = settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)

NUMBERS = [0, 1, -1, 2, 0.5, 999, 5_000_000, 2**31, 2**63, 10**30, 10**400, 1e-320, 1e154, 1e308, -1e308]
TEXTS = ["", " ", "nan", "-inf", "1", "é", "\0", "a\0.png", "..", "x" * 5000, "../" * 3 + "x" * 300 + "/../a.png"]
NODES = [*NUMBERS, *TEXTS, None, True, [], [[]], [[[]]], [None], [1, 2], [[1, 2]], ["a"], {}, {"a": 1}]
# No slash: a data.yaml would send the reader through the whole disk.
WORDS = [
    *map(str, NUMBERS),
    *(text for text in TEXTS if "/" not in text),
    *"\n\r\t,;:\"'#[]{}&*!?-|",
    "[]",
    "{}",
    "9" * 5000,
]


def png(values):
    return cv2.imencode(".png", values)[1].tobytes()


RING = [10, 10, 40, 10, 40, 30]
RUNS = {"size": [50, 100], "counts": [60, 20, 30, 20, 4870]}
MASKS = [[RING, [60, 5, 70, 5, 70, 9.5]], RUNS, {**RUNS, "counts": to_rle(RUNS, 50, 100)["counts"].decode()}]
COCO = {
    "images": [
        {"id": 1, "file_name": "a.png", "height": 50, "width": 100, "window": [0, 0, 100, 50]},
        {"id": 2, "file_name": "b.png"},
    ],
    "categories": [{"id": 1, "name": "ship"}, {"id": 2, "name": "car"}],
    "annotations": [
        {"id": 1, "image_id": 1, "category_id": 1, "segmentation": MASKS[0], "bbox": [10, 5, 60, 25]},
        {"image_id": 2, "category_id": 2, "segmentation": MASKS[1], "iscrowd": 1, "attributes": {"occluded": False}},
        {"image_id": 2, "category_id": 2, "segmentation": MASKS[2]},
        {"image_id": 1, "category_id": 2, "bbox": [1, 2, 3, 4]},
    ],
}
RESULTS = [
    *({"image_id": 1, "category_id": "car", "score": 0.5, "segmentation": mask} for mask in MASKS),
    {"image_id": 2, "category_id": "ship", "score": 1, "bbox": [1, 2, 3, 4]},
]
PAINTED = base64.b64encode(png(np.full((4, 6), 255, np.uint8))).decode()
LABELME = {
    "shapes": [
        {"label": "ship", "points": [[10, 10], [40, 10], [40, 30]], "group_id": 1},
        {"label": "ship", "points": [[50, 5], [55, 8]], "group_id": 1, "shape_type": "mask", "mask": PAINTED},
        {"label": "__ignore__", "points": [[70, 30], [75, 30]], "shape_type": "circle"},
        {"label": "_background_", "points": [[30, 12], [35, 15]], "shape_type": "rectangle"},
    ],
    "imagePath": "a.png",
    "imageHeight": 50,
    "imageWidth": 100,
}
TRIANGLE = [[500_020, 4_999_980], [500_080, 4_999_980], [500_080, 4_999_940], [500_020, 4_999_980]]
GEOMETRIES = [
    {"type": "Polygon", "coordinates": [TRIANGLE]},
    {"type": "GeometryCollection", "geometries": [{"type": "MultiPolygon", "coordinates": [[TRIANGLE[:3]]]}]},
]
GEOJSON = {
    "type": "FeatureCollection",
    "crs": {"properties": {"name": UTM}},
    "features": [{"geometry": shape, "properties": {"class": shape["type"]}} for shape in GEOMETRIES],
}
YOLO = {
    "data.yaml": "path: .\ntrain: images\nval: [list.txt]\nnames:\n  0: ship\n  1: car\n",
    "list.txt": "a.png\n",
    "a.txt": "0 0.1 0.2 0.4 0.2 0.4 0.6\n1 0.5 0.5 0.2 0.2\n",
}
AIRBUS = "ImageId,EncodedPixels\na.png,61 20 111 20\na.png,4991 10\nb.png,\n"


def places(node, above=()):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    return [place for key in keys for place in [(*above, key), *places(node[key], (*above, key))]]


@st.composite
def damaged_json(draw, valid):
    """With up to three nodes replaced, deleted or repeated."""
    content, random = [json.loads(json.dumps(valid))], draw(st.randoms(use_true_random=True))
    for _ in range(random.choice([1, 1, 2, 3])):
        *above, key = random.choice(places(content))
        parent, action = reduce(getitem, above, content), random.random()
        if action < 0.15 and above:
            del parent[key]
        elif action < 0.3 and isinstance(parent, list):
            parent.insert(key, copy.deepcopy(parent[key]))
        else:
            alike = {int: NUMBERS, float: NUMBERS, str: TEXTS}.get(type(parent[key]), NODES)
            parent[key] = copy.deepcopy(random.choice(random.choice([alike, NODES])))
    return json.dumps(content[0])


@st.composite
def damaged_text(draw, valid):
    """With up to three words or signs replaced, deleted or repeated."""
    words, random = re.findall(r"[\w.]+|\W", valid), draw(st.randoms(use_true_random=True))
    for _ in range(random.choice([1, 1, 2, 3])):
        index, odd = random.randrange(len(words)), random.choice(WORDS)
        words[index] = random.choice(["", words[index] * 2, words[index] + odd, odd, odd])
    return "".join(words)


@st.composite
def label_images(draw, suffix):
    """Of any type of number, with a few bytes changed in half of them."""
    kinds = ["u1", "u2"] if suffix == ".png" else ["u1", "i1", "u2", "i2", "i4", "f4", "f8"]
    values = draw(arrays(int, (3, 4), elements=st.sampled_from([0, 0, 0, 63, 24, 26001, -1])))
    values = values[: draw(st.integers(1, 3)), : draw(st.integers(1, 4))]
    bands = [values, *[values * 0] * draw(st.sampled_from([0, 2, 3]))]
    data = bytearray(cv2.imencode(suffix, np.dstack(bands).astype(draw(st.sampled_from(kinds))))[1])
    random = draw(st.randoms(use_true_random=True))
    for _ in range(random.choice([0, 0, 1, 3])):
        index = random.randrange(len(data))
        data[index : index + 1] = random.choice([b"", b"\0", b"\xff", random.randbytes(1), random.randbytes(1)])
    return bytes(data)


def covered(segmentation, height, width):
    patch, x, y = to_patch(segmentation, height, width)
    assert 0 <= x <= x + patch.shape[1] <= width
    assert 0 <= y <= y + patch.shape[0] <= height
    return np.count_nonzero(patch)


def check(name):
    datasets = list(load_splits(str(name)).values())
    describe(take_census(datasets))
    for dataset in datasets:
        for record in dataset.records:
            for annotation in record["annotations"]:
                assert 0 <= annotation["category_id"] < len(dataset.class_names)
                assert dataset.class_names[annotation["category_id"]]
                assert np.isfinite(annotation["bbox"]).all()
                assert min(annotation["bbox"][2:]) > 0
                assert covered(annotation["segmentation"], record["height"], record["width"]) or annotation["iscrowd"]


@pytest.fixture
def coco(write):
    write("a.png"), write("b.png")
    file = write("labels.json", json.dumps(COCO))
    check(file)
    return file


@pytest.fixture
def labelme(tmp_path, write):
    write("a.png")
    file = write("other.json", json.dumps(LABELME))
    check(tmp_path)
    return file


@pytest.fixture
def yolo(tmp_path, write):
    """Writes the valid files, but for those given."""

    def yolo(changed):
        for name, text in (YOLO | changed).items():
            write(name, text)
        write("labels/a.txt", (YOLO | changed)["a.txt"])
        return tmp_path

    write("a.png"), write("images/a.png")
    check(yolo({}))
    return yolo


@pytest.fixture
def airbus(write):
    write("a.png"), write("b.png")
    check(write("ships.csv", AIRBUS))


@pytest.fixture
def survey(tmp_path, write):
    """Writes the labels, and gives the survey's name."""
    scene = write_scene(tmp_path / "scene.tif", paint((50, 100)))

    def survey(text, area="all"):
        return Source.of(str(scene), str(write("labels.geojson", text)), area, "").name

    check(survey(json.dumps(GEOJSON)))
    return survey


@seeded
@given(damaged_json(COCO) | damaged_text(json.dumps(COCO)))
def test_coco(coco, text):
    coco.write_text(text, "utf-8")
    with suppress(InputError):
        check(coco)


@seeded
@given(damaged_json(LABELME))
def test_labelme(labelme, text):
    labelme.write_text(text)
    with suppress(InputError):
        check(labelme.parent)


@pytest.mark.parametrize("name", YOLO)
@seeded
@given(st.data())
def test_yolo(yolo, name, data):
    with suppress(InputError):
        check(yolo({name: data.draw(damaged_text(YOLO[name]))}))


@pytest.mark.usefixtures("airbus")
@seeded
@given(damaged_text(AIRBUS))
def test_airbus(write, text):
    with suppress(InputError):
        check(write("ships.csv", text))


@pytest.mark.parametrize(
    ("image", "labels"),
    [
        ("image/a.png", ["label/a.png"]),
        ("image/a.png", ["label/a.tif"]),
        ("a.png", ["a_instance_id_RGB.png", "a_instance_color_RGB.png"]),
        ("a_leftImg8bit.png", ["a_gtFine_instanceIds.png"]),
    ],
)
@seeded
@given(st.data())
def test_label_images(tmp_path, write, image, labels, data):
    write(image)
    content = data.draw(label_images(labels[0][-4:]))
    for name in labels:
        write(name, "").write_bytes(content)
        content = data.draw(st.just(content) | label_images(name[-4:])) if labels[1:] else content
    with suppress(InputError):
        check(tmp_path)


@seeded
@given(damaged_json(GEOJSON), st.sampled_from(["all", ""]))
def test_geojson(survey, text, area):
    with suppress(InputError):
        check(survey(text, area))


@seeded
@given(damaged_json(RESULTS))
def test_results(coco, write, text):
    dataset = load_dataset(str(coco))
    with suppress(InputError):
        found = read_results(write("results.json", text), dataset)
        assert {*found.images, *found.kinds} <= {0, 1}
        assert np.isfinite([*found.scores, *found.boxes_xywh.ravel()]).all()
        assert (found.boxes_xywh[:, 2:] >= 0).all()
        if len(found) and found.has_masks:
            assert [covered(rle, 50, 100) for rle in found.rles] == found.mask_areas().tolist()


@seeded
@given(st.lists(st.text("012?@OPQ_`o/pé", max_size=8), min_size=1, max_size=3))
def test_any_text_is_decoded_as_pycocotools_would_or_refused(texts):
    try:
        runs, starts = decode_counts(texts)
    except ValueError:
        return
    for text, own in zip(texts, np.split(runs, starts[1:]), strict=True):
        assert coco_mask.area({"size": [1, 1], "counts": text}) == own[1::2].sum() % 2**32


@seeded
@given(st.lists(st.integers(0, 30), max_size=8))
def test_runs_of_no_length_change_nothing(cuts):
    counts = np.diff([0, *sorted(cuts), 30]).tolist()
    mask = (np.arange(len(counts)) % 2).astype(np.uint8).repeat(counts).reshape(6, 5).T
    written = {"size": [5, 6], "counts": counts}
    for rle in (written, to_rle(written, 5, 6)):
        assert to_rle(from_patch(*to_patch(rle, 5, 6), 5, 6), 5, 6) == coco_mask.encode(mask)


@pytest.mark.parametrize(
    "name", ["x" * 300, "a/" * 20_000, "../" * 3000 + "z.png", "/\0"], ids=["long", "deep", "up", "null"]
)
def test_names_that_no_file_can_have(coco, name):
    coco.write_text(json.dumps(COCO).replace('"b.png"', json.dumps(name)))
    with pytest.raises(InputError, match=r"image 2: .* does not exist"):
        check(coco)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("train: *z", "does not exist"),
        ("path: *z\ntrain: absent", "does not exist"),
        ("train: &own [*own]", "not valid YAML"),
        ('train: "/\\0"', "does not exist"),
        ('train: "/\\ud800"', "does not exist"),
        ('train: "\\UFFFFFFFF"', "not valid YAML"),
        ("names: *z", "does not list the classes"),
        ('names: ["\\ud800"]', "does not list the classes"),
    ],
)
def test_yaml_aliases_and_escapes(yolo, lines, message):
    doubling = "".join(f"{new}: &{new} [*{old}, *{old}, *{old}]\n" for old, new in pairwise(ascii_lowercase))
    start = f"a: &a [images]\n{doubling}names: [ship, car]\n"
    check(yolo({"data.yaml": f"{start}train: *a"}))
    with pytest.raises(InputError, match=message):
        check(yolo({"data.yaml": start + lines}))


def test_a_labelme_mask_that_states_a_huge_size(labelme):
    data = bytearray(base64.b64decode(PAINTED))
    data[16:24] = (50_000).to_bytes(4, "big") * 2
    data[29:33] = zlib.crc32(data[12:29]).to_bytes(4, "big")
    labelme.write_text(json.dumps(LABELME).replace(PAINTED, base64.b64encode(data).decode()))
    with pytest.raises(InputError, match=r"shape 2: .* cannot be read"):
        check(labelme.parent)


def test_a_label_image_that_is_too_wide_for_opencv(tmp_path, write):
    write("image/a.png")
    write("label/a.tif", np.zeros((1, 2**20 + 1), np.uint8))
    with pytest.raises(InputError, match="Cannot read the label image"):
        check(tmp_path)


@pytest.mark.parametrize(("x", "message"), [(10**400, "damaged"), (1e308, "far off any map")], ids=["whole", "float"])
def test_huge_coordinates(survey, x, message):
    with pytest.raises(InputError, match=message):
        check(survey(json.dumps(GEOJSON).replace("500080", str(x), 1)))


def test_features_with_columns_of_their_own_take_little_memory(write):
    features = [{"properties": {f"tag{number}": number}} for number in range(2000)]
    file = write("tags.geojson", json.dumps(GEOJSON | {"features": features}))
    tracemalloc.start()
    layer = read_layer(str(file), ["TAG1"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert layer.column("TAG1")[:3] == [None, 1, None]
    assert peak < 1e7


def test_masks_of_only_long_runs_leave_the_heap_whole():
    stripes = [[left, 0, right, 0, right, 10_000, left, 10_000] for left, right in ((2000, 4000), (6000, 10_000))]
    runs = {"size": [10_000, 10_000], "counts": [20_000_000] * 3 + [40_000_000]}
    for segmentation in [stripes, runs] * 20:
        assert decode_counts([to_rle(segmentation, 10_000, 10_000)["counts"]])[0].tolist() == runs["counts"]


@seeded
@given(st.lists(st.lists(st.tuples(*[st.floats(-40, 90)] * 2), min_size=3, max_size=7), min_size=1, max_size=3))
def test_polygons_of_a_large_image_are_drawn_as_pycocotools_would(rings):
    rings = [array("d", np.ravel(ring)) for ring in rings]
    assert to_rle(rings, 5000, 4000) == coco_mask.merge(coco_mask.frPyObjects(rings, 5000, 4000))
