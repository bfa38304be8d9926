import pytest

from helpers import CONFIGS
from mcsam_d2.engine.settings import load_config
from mcsam_d2.errors import InputError


def test_the_papers_config_has_the_papers_values():
    cfg, _ = load_config(str(CONFIGS["learned"]), [])
    solver, head, sam = cfg.SOLVER, cfg.MODEL.MASK2FORMER, cfg.MODEL.SAM
    assert (solver.IMS_PER_BATCH, solver.EPOCHS, solver.BASE_LR, solver.WEIGHT_DECAY) == (64, 300, 1e-4, 1e-3)
    assert (head.QUERIES, head.WIDTH, head.PIXEL_LAYERS, head.QUERY_LAYERS) == ("learned", 256, 6, 9)
    assert (cfg.INPUT.IMAGE_SIZE, sam.DEPTH, sam.MONA.FIRST_BLOCK, sam.DETAIL_WIDTH) == (1024, 0, 0, 0)


def test_values_are_read_as_they_are_meant():
    pairs = ["INPUT.SCALE", "1", "OUTPUT_DIR", "2024", "DATASETS.TRAIN", "my data/a.json", "DATASETS.TEST", "('a','b')"]
    cfg, _ = load_config(str(CONFIGS["proposed"]), [*pairs, "SOLVER.BASE_LR", "1e-3", "INPUT.QUARTER_TURNS", "false"])
    assert (cfg.INPUT.SCALE, cfg.OUTPUT_DIR, cfg.SOLVER.BASE_LR, cfg.INPUT.QUARTER_TURNS) == (1, "2024", 1e-3, False)
    assert (cfg.DATASETS.TRAIN, cfg.DATASETS.TEST) == (("my data/a.json",), ("a", "b"))


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ("SOLVER.MAX_ITERS 5", r"Unknown key SOLVER\.MAX_ITERS .* Did you mean SOLVER\.MAX_ITER\?"),
        ("SOLVER.MAX_ITER", "KEY VALUE pairs"),
        ("SOLVER.MAX_ITER many", "takes a value such as"),
        ("SOLVER.IMS_PER_BATCH 0", "from 1 to"),
        ("SOLVER.WARMUP_ITERS 5", "Use SOLVER.WARMUP_FRACTION"),
        ("MODEL.MASK2FORMER.QUERIES dense", "'learned' or 'proposed'"),
        ("MODEL.MASK2FORMER.WIDTH 100", "multiple of 32"),
        ("MODEL.DEVICE cuda:99", "Use 'cpu'"),
        ("MODEL.SAM.ADAPTER prefix", "'mona' or 'adapter' or 'lora' or 'none'"),
        ("MODEL.BACKBONE.NAME build_resnet_fpn_backbone MODEL.RESNETS.WEIGHTS a/b", "ignores MODEL.RESNETS.WEIGHTS"),
        ("INPUT.IMAGE_SIZE 512", "whole images"),
    ],
)
def test_bad_settings_are_named(pairs, message):
    with pytest.raises(InputError, match=message):
        load_config(str(CONFIGS["proposed"]), pairs.split())


@pytest.mark.parametrize("text", ["MODEL: [", "", "_BASE_: absent.yaml", "SEED: !!python/object/apply:int ['1']"])
def test_a_broken_or_executable_config_is_refused(text, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InputError, match=r"Cannot read the config .*a\.yaml"):
        load_config(str(tmp_path / "a.yaml"), [])


def test_a_config_cannot_cause_a_download_or_take_forever(tmp_path):
    bomb = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(40))
    cases = {
        "_BASE_: https://127.0.0.1/a.yaml": "is an address",
        "_BASE_: a.yaml": "is its own",
        bomb: "more than 200,000 values",
        "a: &a [*a]": "more than 200,000 values",
        f"_BASE_: {CONFIGS['rcnn']}\nMODEL: {{RESNETS: {{WEIGHTS: some/one}}}}": "would download some/one",
    }
    for text, message in cases.items():
        (tmp_path / "a.yaml").write_text(text)
        with pytest.raises(InputError, match=message):
            load_config(str(tmp_path / "a.yaml"), [])
    assert load_config(str(tmp_path / "a.yaml"), ["MODEL.RESNETS.WEIGHTS", "some/one"])[0].MODEL.RESNETS.WEIGHTS


def test_a_parallel_module_needs_no_quotes_in_yaml(tmp_path):
    text = "MODEL:\n  SBFPN:\n    ATTENTION: [CA-SA]\n    EXPERTS: [NA, [CA-NA-SA]]\n"
    (tmp_path / "a.yaml").write_text(f"_BASE_: {CONFIGS['rcnn']}\n{text}")
    neck = load_config(str(tmp_path / "a.yaml"), [])[0].MODEL.SBFPN
    assert (neck.ATTENTION, neck.EXPERTS) == ("[CA-SA]", ("NA", "[CA-NA-SA]"))
