"""The race's plumbing. Nothing here is timed."""

import shlex
import tarfile

import pytest
from toys import picture

from benchmarks import ablate, publish, sources
from benchmarks.rows import ROWS
from vivace import lookup
from vivace.cli.train import parse


@pytest.mark.parametrize("page", publish.PAGES, ids=lambda page: page.name)
def test_no_table_is_stale(page):
    assert page.read_text(encoding="utf-8") == publish.fresh(page), "Run: python -m benchmarks.publish"


@pytest.mark.parametrize("name", ROWS)
def test_each_command_of_a_row_is_accepted(name):
    row = ROWS[name]
    commands = [f"{row.rival.partition('--methods')[0]} {trial.partition('--methods')[0]}" for trial in row.trials]
    commands += [f"fast {change}" for change in ablate.OTHERS[name]] + list(row.ours)
    for command in commands:
        recipe = parse(lookup.module_named(row.recipe), shlex.split(f"{command} {row.flags}")).recipe
        assert recipe.origin.variant == command.split()[0]


def test_missing_data_is_downloaded_once_and_arranged(tmp_path, monkeypatch):
    for split in ("train", "val"):
        picture(f"imagenette2-320/{split}/n01/a.JPEG", format="JPEG")
    with tarfile.open("all.tgz", "w:gz") as archive:
        archive.add("imagenette2-320")
    monkeypatch.setattr(sources, "PLACES", (tmp_path / "data",))
    monkeypatch.setitem(sources.SOURCES, "imagenette", ((tmp_path / "all.tgz").as_uri(), sources.imagenette))
    found = sources.find("imagenette")
    (tmp_path / "all.tgz").unlink()
    assert sources.find("imagenette") == found
    assert sorted(str(path.relative_to(found)) for path in found.rglob("*.JPEG")) == [
        "train/n01/a.JPEG",
        "val/n01/a.JPEG",
    ]
