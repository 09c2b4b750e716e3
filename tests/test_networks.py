"""--model and --pretrained in the image recipes, with our networks and with timm's."""

import importlib
import json
import math
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

import vivace
from recipes import _networks
from vivace.build import build_model
from vivace.cli.train import parse
from vivace.errors import VivaceError
from vivace.rules import Rules

INFO = {"classes": ["a", "b", "c"]}


def recipe_for(flags, module="resnet50_imagenet"):
    return parse(importlib.import_module(f"recipes.{module}"), flags.split()).recipe


def settled(flags, module="resnet50_imagenet", source=None):
    rules = Rules(recipe_for(flags, module))
    rules.before_data(source)
    return rules.recipe


def network(flags, info=INFO, module="resnet50_imagenet"):
    return build_model(settled(flags, module), info)[0]


def smoke(flags, out, module="resnet50_imagenet"):
    recipe = recipe_for(f"{flags} --batch-size 4 --duration 2ba", module)
    trainer = vivace.Trainer(recipe, smoke=True, out=out, quiet=True, workers=0)
    trainer.fit()
    return trainer.model


def as_on_the_hub(model, folder, **config):
    folder.mkdir()
    save_file(model.state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"architecture": model.pretrained_cfg["architecture"], **config}))
    return folder


@pytest.mark.parametrize(
    "flags",
    [
        "--model test_efficientnet --drop-path 0.1",
        "--model test_vit --image-size 32 --add progressive_resizing",  # takes one size alone
        "--model dla46x_c --loss bce",  # has a convolution for a head
    ],
)
def test_a_timm_network_trains_and_reloads(tmp_path, flags):
    trained, x = smoke(flags, tmp_path / "run"), torch.randn(2, 3, 32, 32)
    expected = trained.to(memory_format=torch.contiguous_format)(x)
    torch.testing.assert_close(vivace.load(tmp_path / "run")(x), expected)
    stock = timm.create_model(flags.split()[1], num_classes=4, **({"img_size": 32} if "vit" in flags else {}))
    stock.load_state_dict(trained.state_dict())
    torch.testing.assert_close(stock.eval()(x), expected)
    untrained = build_model(settled(flags, source=vivace.recipe.Builtin.SMOKE), {"classes": "abcd"})[0]
    assert not torch.allclose(next(untrained.parameters()), next(trained.parameters()))


def test_a_head_without_a_bias_takes_the_binary_loss(monkeypatch):
    create = timm.create_model

    def without_bias(*arguments, **options):
        model = create(*arguments, **options)
        model.get_classifier().bias = None
        return model

    assert torch.allclose(network("--model test_resnet --loss bce").fc.bias, torch.tensor(-math.log(3)))
    monkeypatch.setattr(timm, "create_model", without_bias)
    assert network("--model test_resnet --loss bce")(torch.randn(2, 3, 32, 32)).shape == (2, 3)


def test_both_heads_of_a_distilled_network_are_found():
    with torch.device("meta"):
        assert list(_networks.heads_of(timm.create_model("deit_tiny_distilled_patch16_224"))) == ["head", "head_dist"]


def test_the_picture_size_follows_the_network_unless_it_is_given():
    sizes = [
        (recipe.image_size, recipe.train_size, recipe.eval_resize)
        for recipe in map(settled, ("--model test_vit", "--model test_vit --image-size 224", "--model efficientnet_b3"))
    ]
    assert sizes == [(160, 160, 183), (224, 224, 256), (300, 300, 343)]
    assert settled("--model efficientnet_b3", "resnet20_cifar10").image_size == 32


def test_settings_pinned_for_one_family_are_not_forced_on_another():
    assert (settled("--model resnet20").init, settled("--model vit_tiny_patch16").init) == ("kaiming", "model")
    assert settled("--model vit_tiny_patch16", "vit_s16_imagenet").dropout == 0.1
    assert settled("--model resnet18", "vit_s16_imagenet").dropout is None
    assert network("--model resnet20", module="convnet_mnist")(torch.randn(2, 3, 28, 28)).shape == (2, 3)


def test_the_prefix_picks_timms_network_of_the_same_name():
    with torch.device("meta"):
        modules = [type(network(f"--model {name}")).__module__ for name in ("resnet18", "timm/resnet18")]
    assert modules == ["models.resnet", "timm.models.resnet"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model convnext_tinny", "Did you mean convnext_tiny"),
        ("--model convnext_tiny.fb_in1k", "--pretrained timm/convnext_tiny.fb_in1k"),
        ("--model test_resnet --width 8", "has no --width"),
        ("--model test_resnet --patch-size 8", "cannot build test_resnet.*--patch-size"),
        ("--model resnet18 --dropout 0.1", "has no --dropout"),
        ("--model resnet18 --mean 0 --std 1", "takes colour pictures"),
        ("--model convnet --image-size 4", "cannot take pictures of 4 pixels"),
    ],
)
def test_a_network_that_cannot_be_built_gets_one_clear_error(flags, message):
    with pytest.raises(VivaceError, match=message):
        network(flags)


def test_a_name_in_a_run_folder_never_reaches_timms_loaders(tmp_path, monkeypatch):
    smoke("", tmp_path / "run", "convnet_mnist")
    record = json.loads((tmp_path / "run/recipe.json").read_text())
    monkeypatch.setattr(timm, "create_model", lambda *arguments, **options: pytest.fail("timm was given the name"))
    for name in ("hf-hub:timm/resnet18.a1_in1k", "timm/hf_hub:a/b", f"local-dir:{tmp_path}", "resnet18.a1_in1k", "os"):
        record["settings"]["model"] = name
        (tmp_path / "run/recipe.json").write_text(json.dumps(record))
        with pytest.raises(VivaceError, match=r"no model named|names weights"):
            vivace.load(tmp_path / "run")


def test_pretrained_weights_bring_their_network_and_keep_their_head_only_for_their_classes(tmp_path):
    theirs, x = timm.create_model("test_convnext", num_classes=3).eval(), torch.randn(2, 3, 64, 64)
    folder = as_on_the_hub(theirs, tmp_path / "w", label_names=INFO["classes"], pretrained_cfg={"mean": [0.5] * 3})
    assert settled(f"--pretrained {folder}").mean == (0.5, 0.5, 0.5)
    torch.testing.assert_close(network(f"--pretrained {folder}").eval()(x), theirs(x))
    for classes in ("abd", "ab"):
        recipe = settled(f"--pretrained {folder} --head-only")
        recipe.freeze(ours := build_model(recipe, {"classes": list(classes)})[0].eval())
        assert not ours(x).any() and torch.equal(ours.forward_features(x), theirs.forward_features(x))
        assert [name for name, p in ours.named_parameters() if p.requires_grad] == ["head.fc.weight", "head.fc.bias"]


def test_a_fixed_size_network_takes_pretrained_weights_at_another_size(tmp_path):
    theirs, x = timm.create_model("test_vit", num_classes=3, dynamic_img_size=True).eval(), torch.randn(2, 3, 64, 64)
    folder = as_on_the_hub(theirs, tmp_path / "w")
    torch.testing.assert_close(network(f"--pretrained {folder} --image-size 64").eval()(x), theirs(x))


@pytest.mark.parametrize("damage", [lambda state: state.pop("norm.bias"), dict.clear])
def test_weights_that_lack_a_key_are_refused(tmp_path, damage):
    theirs = timm.create_model("test_vit", num_classes=5)
    folder, state = as_on_the_hub(theirs, tmp_path / "w"), dict(theirs.state_dict())
    damage(state)
    save_file(state, folder / "model.safetensors")
    with pytest.raises(ValueError, match="missing, such as"):
        network(f"--pretrained {folder}")


def test_weights_of_an_altered_timm_network_are_refused(tmp_path):
    folder = as_on_the_hub(timm.create_model("test_resnet"), tmp_path / "w", model_args={"act_layer": "silu"})
    with pytest.raises(VivaceError, match="by act_layer"):
        settled(f"--pretrained {folder}")


def test_timms_vit_weights_go_to_our_vit(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "vit_tiny_patch16_384"}))
    assert settled(f"--pretrained {tmp_path}").model == "vit_tiny_patch16"


def test_a_vit_run_starts_another_at_a_new_size(tmp_path):
    first = smoke("--patch-size 8 --norm-eps 0.001", tmp_path / "run", "vit_s16_imagenet")
    second = network(f"--pretrained {tmp_path / 'run'} --image-size 48", module="efficientnet_b0_imagenet")
    assert second.pos_embed.shape[1] == 1 + 6 * 6 and second.norm.eps == 0.001
    assert torch.equal(second.patch_embed.proj.weight, first.patch_embed.proj.weight)


def test_the_convnet_is_grey_for_idx_files_and_sees_colour_in_photos(tmp_path):
    (tmp_path / "idx").mkdir()
    labels = tmp_path / "idx/train-labels-idx1-ubyte"
    labels.write_bytes(b"\0\0\x08\x01" + (60_000).to_bytes(4) + bytes(60_000))
    full, short = (settled(flags, "convnet_mnist", str(labels.parent)) for flags in ("", "--duration 1ep"))
    assert (full.mean, full.batch_size, full.lr) == ((0.0,), 2048, 0.1)
    assert (short.batch_size, short.lr, short.warmup) == (128, 0.05, "0.1dur")
    photos = build_model(settled("", "convnet_mnist", str(tmp_path)), INFO)[0]
    assert photos.conv1.in_channels == 3


@pytest.mark.real
def test_googles_vit_names_imagenet_photos_through_a_recipe(shared, tmp_path):
    for photo in sorted((shared / "imagenet-photos").glob("*.JPEG"))[::32]:
        (tmp_path / "val" / photo.name[:9]).mkdir(parents=True)
        (tmp_path / "val" / photo.name[:9] / photo.name).symlink_to(photo)
    name = "google/vit-base-patch16-224"
    recipe = settled(f"--pretrained {name}")
    assert (recipe.model, recipe.norm_eps, recipe.mean) == ("vit_base_patch16", 1e-12, (0.5, 0.5, 0.5))
    assert vivace.evaluate(name, tmp_path, workers=0)["metrics"]["accuracy"] >= 0.75


@pytest.mark.real
def test_hub_weights_give_the_same_logits_in_timms_network_and_ours():
    info, x = {"classes": range(1000)}, torch.randn(2, 3, 64, 64)
    ours, timms = (
        network(f"--pretrained timm/resnet18.a1_in1k {more}", info) for more in ("", "--model timm/resnet18")
    )
    assert type(ours) is not type(timms) and isinstance(ours.fc, nn.Linear) and ours.fc.weight.any()
    torch.testing.assert_close(ours.eval()(x), timms.eval()(x), atol=1e-4, rtol=0)


def test_fast_leaves_out_what_does_not_suit_the_network():
    smoke("fast --model convnet", "run")
    followed = json.loads(Path("run/recipe.json").read_text())["followed"]
    assert [change["value"] for change in followed if change["setting"] == "remove"] == [["progressive_depth"]]
    with pytest.raises(vivace.VivaceError, match="changed 0 layers"):
        smoke("fast --model convnet --add progressive_depth", "other")
