"""Every shipped recipe through the command line, and typing errors in recipes and profiles."""

import math
from importlib.resources import files

import pytest
import torch

import neurowave
from neurowave.errors import InputError
from neurowave.graph.hardware import load_profile
from neurowave.images.task_names import SCALES
from neurowave.training.microbatch import compute_microbatch_sizes
from neurowave.training.recipe import RECIPE_DIRECTORY, list_shipped_recipes, load_recipe
from neurowave.training.trainer import compute_learning_rate
from tests.helpers.training_runs import TINY, load_weights, to_set_options, write_clean_images


@pytest.fixture
def train(cli, tmp_path, monkeypatch):
    """Runs `train` on tiny images. With --from, the architecture is not changed."""
    monkeypatch.chdir(tmp_path)
    write_clean_images(tmp_path / "clean")

    def run(name, arguments="", json=True):
        changes = TINY[next((family for family in ("wavemix", "spwm-chip") if family in name), "spwm")]
        changes = [change for change in changes if "--from" not in arguments or not change.startswith("model.")]
        return (cli.json if json else cli)(
            "train", name, "--data", "clean", *to_set_options(changes), *arguments.split()
        )

    return run


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in list_shipped_recipes() if name != "finetune"])
def test_every_shipped_recipe_trains(name, train):
    arguments = "--steps 2 --device cpu"
    if load_recipe(name).quantise:  # it needs a trained model
        train(name, f"{arguments} --set quantise=false --out float")
        arguments += " --from float"
    result = train(name, arguments)
    assert result["steps"] == 2 and math.isfinite(result["psnr"])
    model, recipe = neurowave.load(f"runs/{name}"), load_recipe(name)
    assert (model.task.name, model.preprocessing.tone) == (recipe.task, recipe.tone)
    assert model(torch.rand(1, 3, 5, 5)).shape[-1] == 5 * SCALES.get(recipe.task, 1)


@pytest.mark.slow
def test_from_transfers_weights_to_another_task_and_tone(train):
    train("spwm-denoise", "--steps 2 --out a")
    train("spwm-lowlight", "--from a --steps 1 --set optimiser.rate=1e-9 --out b")
    model = neurowave.load("b")
    assert (model.task.name, model.preprocessing.tone) == ("lowlight", "illumination")
    torch.testing.assert_close(dict(model.named_parameters()), dict(neurowave.load("a").named_parameters()))
    train("finetune", "--from b --steps 1 --out c")
    assert neurowave.load("c").preprocessing.tone == "illumination"


def test_from_x2_initializes_both_stages_of_x4(train):
    train("wavemix-x2", "--steps 2 --out x2")
    train("wavemix-x4", "--from x2 --steps 1 --set optimiser.rate=1e-9 --out x4")
    initial_state = neurowave.load("x2").network.stages[0].state_dict()
    assert initial_state["luma.tail.1.weight"].any()
    stages = neurowave.load("x4").network.stages
    torch.testing.assert_close([stage.state_dict() for stage in stages], [initial_state, initial_state])
    result = train("spwm-derain", "--from x2", json=False)
    assert result.status == 2 and "is a wavemix model, and this recipe trains spwm" in result.err


@pytest.mark.slow
def test_scenes_change_the_weights_and_the_fingerprint(train, tmp_path):
    write_clean_images(tmp_path / "scenes", top=20)
    train("spwm-derain", "--steps 1 --out plain")
    train("spwm-derain", "--steps 1 --out other --scenes scenes")
    assert not load_weights(tmp_path / "plain")["head.conv.weight"].equal(
        load_weights(tmp_path / "other")["head.conv.weight"]
    )
    assert "other training images" in train("spwm-derain", "--out plain --scenes scenes --resume", json=False).err


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("wavemix-x2", "--set model.blocks=0", "nothing to train"),
        ("wavemix-x2", "--from bicubic-x2", "nothing to train"),
        ("wavemix-x2", "--from spwm-derain", "is a spwm model, and this recipe trains wavemix"),
        ("wavemix-x2", "--scenes clean", "uses neither"),
        ("wavemix-x2", "--device tpu", "no device 'tpu'"),
    ],
)
def test_a_rejected_run_creates_no_directory(name, arguments, message, train, tmp_path):
    result = train(name, arguments, json=False)
    assert result.status == 2 and message in result.err
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("name", ["wavemix-x2-paper", "wavemix-x4-paper"])
def test_wavemix_paper_recipes_match_the_paper_in_bounded_memory(name):
    recipe = load_recipe(name)
    assert (recipe.loss, recipe.model.dropout, recipe.data.augment, recipe.data.patch) == ("huber", 0.3, "none", 64)
    assert [compute_learning_rate(recipe, step) for step in (0, recipe.steps // 2, recipe.steps - 1)] == [1e-3] * 3
    sizes = compute_microbatch_sizes(recipe, torch.device("cpu"))
    assert sum(sizes) == 432 and max(sizes) * (64 * SCALES[recipe.task]) ** 2 < 2**19


def test_a_patch_that_exceeds_memory_is_rejected():
    with pytest.raises(InputError, match=r"GiB of memory.*Lower data\.patch"):
        compute_microbatch_sizes(
            load_recipe("wavemix-x8", ["data.patch=2048", "model.width=1024"]), torch.device("cpu")
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("data.bacth=4", r"data\.bacth: .*nearest valid one is data\.batch\)"),
        ("optimizer.rate=1", r"optimizer: .*nearest valid one is optimiser\)"),
        ("STEPS=4", r"nearest valid one is steps\)"),
        ("batch=4", r"nearest valid one is data\.batch\)"),
        ("model.width=4", r" model\.width: .*nearest valid one is model\.widths\)"),
        ("optimiser.lr=1", "valid ones are name, rate, "),
        ("model.widths=[4, 0]", r" model\.widths\.1: .*greater than or equal to 1, not 0"),
        ("model.tile=20", r"\. model: the tile, 20"),
        ("model.architecture=WaveMixSR", r"model\.architecture: .*nearest is 'wavemix'"),
        ("loss=hubber", r"loss: .*not 'hubber' \(the nearest is 'huber'\)"),
        ("optimiser.sgd_share=2", r"sgd_share: .*less than or equal to 1, not 2"),
        ("data=4", "data: Input should be a table"),
    ],
)
def test_an_error_suggests_the_nearest_valid_key_or_value(change, message):
    with pytest.raises(InputError, match=message):
        load_recipe("spwm-derain", [change])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[static_power]", "[static_pwer]", r"nearest valid one is static_power\)"),
        ('kind = "data sheet"', 'kind = "Datasheet"', "nearest is 'data sheet'"),
    ],
)
def test_profile_errors_suggest_the_nearest_valid_key_or_value(old, new, message, tmp_path):
    (tmp_path / "mine.toml").write_text((files("neurowave.hw_profiles") / "loihi2.toml").read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        load_profile(tmp_path / "mine.toml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_line_ends_and_byte_order_marks_make_no_difference(encoding, newline, tmp_path):
    for load, shipped in (
        (load_recipe, RECIPE_DIRECTORY / "wavemix-x2.toml"),
        (load_profile, files("neurowave.hw_profiles") / "h100.toml"),
    ):
        (tmp_path / shipped.name).write_text(shipped.read_text("utf-8"), encoding, newline=newline)
        assert load(tmp_path / shipped.name) == load(shipped)


def test_an_invisible_character_is_shown(tmp_path):
    (tmp_path / "mine.toml").write_text("seed = 1\nsteps =\N{NO-BREAK SPACE}5\n", "utf-8")
    with pytest.raises(InputError, match=r"line 2.*'steps =\\xa05'"):
        load_recipe(tmp_path / "mine.toml")
