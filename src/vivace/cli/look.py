"""The commands that look at a run, a network or the environment. torch is imported late, so that --help is quick."""

from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

import vivace
from vivace.cli.use import Run
from vivace.errors import printable
from vivace.options import Precision


def report(
    run: Run,
    /,
    out: Path | None = None,
    data: str | None = None,
    samples: int | None = None,
    recipe: str | None = None,
    weights: Literal["final", "best"] | None = None,
    device: str | None = None,
) -> None:
    """Write one page about a run: its curves, settings, time and errors.

    Args:
        run: A run folder, finished or not.
        out: The .html file. By default, report.html in the run folder.
        data: The data to look for errors in. By default, what the run was trained on.
        samples: How many validation samples to look at: by default 10,000 to classify, else 200. 0 shows no data.
        recipe: The file with your own recipe.
        weights: By default the final weights, or the best of a run that has not finished.
        device: cpu, cuda, cuda:1 or mps. By default, the fastest one present.
    """
    page = vivace.report(run, out, data=data, samples=samples, recipe=recipe, weights=weights, device=device)
    print(printable(f"Wrote {page}."))


def benchmark(
    model: Annotated[str, tyro.conf.arg(metavar="MODEL")],
    /,
    size: str | None = None,
    batch_size: int | None = None,
    image_size: int | None = None,
    length: int | None = None,
    layers: bool = False,
    depth: int = 2,
    device: str | None = None,
    precision: Precision | None = None,
    compile: bool = False,
    out: Path | None = None,
) -> None:
    """Time the forward and backward pass of a network of the zoo or of timm.

    Args:
        model: Such as resnet50, convnext_tiny, unet, deeplabv3_plus, fcos_resnet18_fpn, gpt2, bert or char_rnn.
        size: For gpt2, bert and char_rnn, such as nano.
        batch_size: By default, a small one that suits the network and the device.
        image_size: The side of the pictures. By default, the network's own.
        length: The tokens in a row.
        layers: Time each layer too.
        depth: With --layers, how many levels of modules to list.
        device: cpu, cuda, cuda:1 or mps. By default, the fastest one present.
        precision: By default, as a run would choose.
        compile: Use torch.compile.
        out: Write the figures to this JSON file.
    """
    from vivace import files
    from vivace.inspecting import timing

    shape: dict[str, Any] = {"size": size, "batch_size": batch_size, "image_size": image_size, "length": length}
    how: dict[str, Any] = {"device": device, "precision": precision, "compile": compile}
    result = timing.benchmark(model, layers=layers, depth=depth, **shape, **how)
    print(timing.describe(result))
    if out:
        files.write_json(out, result)


def env() -> None:
    """Print the versions and hardware that a bug report needs."""
    from vivace.inspecting import environment

    print(environment.describe())
