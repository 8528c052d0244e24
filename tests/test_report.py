"""`make report`, `make studies` and `make article`, from the command to the rendered site."""

import json
import re
import shutil
import subprocess

import av
import numpy as np
import pytest
from conftest import extract_page_text, find_readme_commands, run_cli

from sim2real_lib import cli
from sim2real_lib.errors import Sim2RealError
from sim2real_lib.methods import METHODS
from sim2real_lib.metrics.scores import METRICS
from sim2real_lib.reporting import article, notebooks, pipeline

pytestmark = pytest.mark.slow


def read_record(output_directory, name):
    return json.loads((output_directory / f"{name}.json").read_text())


def test_the_article_shows_the_results_and_their_provenance(report_directory):
    results = read_record(report_directory, "results")
    text = extract_page_text(report_directory / "site/index.html")
    assert results["splits"] == {"train": 8, "val": 4, "test": 4}
    for split, scores in results["scores"].items():
        assert list(scores) == [name for name, method in METHODS.items() if not method.companion]
        for method, method_scores in scores.items():
            l1, (low, high) = method_scores["l1"], results["intervals"][split][method]["l1"]
            assert low < l1 < high and f"{l1:.4f} ± {(high - low) / 2:.4f}" in text
    provenance = [results["provenance"][key] for key in ("data", "profile", "commit", "hardware")]
    notices = ["a stand-in, not KITTI", "a miniature, not SD-Turbo", "a test build", "One seed."]
    for phrase in [*provenance, *notices, "too few to tell", "does not test the purpose"]:
        assert phrase in text


def test_the_studies_add_their_scores_and_remove_those_limitations(studies_directory):
    studies = read_record(studies_directory, "studies")
    text = extract_page_text(studies_directory / "site/index.html")
    assert not studies["left_out"] and studies["flicker"]["identity"] == 1
    for method in METHODS:
        assert len(studies["downstream"][method]["by_seed"]) == 3
        assert f"{studies['downstream'][method]['miou']:.1f} ± " in text
        assert f"{studies['layout'][method]:.1f} ± " in text
    assert [row["misalignment"] for row in studies["misalignment"]] == [0, 1]
    assert studies["pretraining"]["random"] != studies["pretraining"]["pretrained"]
    assert "This run does not" not in text and "A fifth translator" in text


def test_the_notebooks_score_each_run_once(studies_directory):
    cache_entries = {path.name for path in (studies_directory / "evaluations").iterdir()}
    assert cache_entries == set(read_record(studies_directory, "results")["pictures"].values())


def test_the_site_is_complete_and_needs_no_other_host(studies_directory):
    site_directory = studies_directory / "site"
    html = (site_directory / "index.html").read_text(encoding="utf-8")
    assert len(set(re.findall(r'id="ref-(\w+)"', html))) == 9 and "column-margin" in html
    assert len(re.findall(r'<math display="block"', html)) == 5
    for source_path in notebooks.list_notebooks():
        assert f'notebooks/{source_path.stem}.html"' in html
    for path in site_directory.rglob("*.html"):
        assert not re.search(r'<(script|link|img)[^>]* (src|href)="(https?:)?//', path.read_text())
    assert (site_directory / "index.html").stat().st_size < 10e6
    assert (site_directory / "article.pdf").read_bytes().count(b"/Subtype /Image") > 5
    unet_l1 = read_record(studies_directory, "results")["scores"]["test"]["unet"]["l1"]
    assert f"{unet_l1:.4f}" in extract_page_text(site_directory / "slides.html")


def test_the_readmes_translate_command_runs(clone, studies_directory):
    with av.open(clone / "drive.mp4", "w") as video:
        stream = video.add_stream("h264", 10, width=48, height=32)
        frame = av.VideoFrame.from_ndarray(np.zeros((32, 48, 3), np.uint8))
        video.mux([*stream.encode(frame), *stream.encode()])
    (command,) = find_readme_commands(r".*sim2real translate .*")
    subprocess.run(command, cwd=clone, check=True)
    with av.open(clone / command[-1]) as video:
        assert len(list(video.decode())) == 1


def test_the_readmes_commands_for_other_data_forward_their_options(clone):
    """They need a GPU or a user's frames, so a stub that prints its arguments is run instead."""
    (stub_path := clone / "echo" / "sim2real").parent.mkdir()
    stub_path.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    stub_path.chmod(0o755)
    commands = find_readme_commands(r"make .*=.*")
    assert commands
    for command in commands:
        stdout = subprocess.check_output([*command, "-s", "BIN=echo"], cwd=clone, text=True)
        options = vars(cli.build_parser().parse_args(stdout.splitlines()))
        for name, _, value in (argument.partition("=") for argument in command[2:]):
            assert options[name.lower()] == (cli.parse_seeds(value) if name == "SEEDS" else value)


def test_an_incomplete_backbone_is_reported_before_any_notebook_runs(
    backbone, data, tmp_path, random_weights
):
    incomplete_backbone = shutil.copytree(backbone, tmp_path / "backbone")
    next(incomplete_backbone.glob("vae/*.safetensors")).unlink()
    profile_path = tmp_path / "custom.toml"
    profile_path.write_text(f'extends = "smoke"\n[turbo]\nbackbone = "{incomplete_backbone}"\n')
    with pytest.raises(Sim2RealError, match=re.escape(str(incomplete_backbone))):
        pipeline.build_report(str(profile_path), str(data), (), str(tmp_path / "out"))
    assert not (tmp_path / "out" / "notebooks").exists()


def test_the_article_renders_from_an_output_directory_of_version_0_1(samples, tmp_path):
    output_directory = tmp_path / "out"
    stored_directory = samples / "stored-0953176" / "out"
    for path in filter(lambda path: path.is_file(), stored_directory.rglob("*")):
        copied_path = output_directory / path.relative_to(stored_directory)
        copied_path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copied_path)  # without the read-only permissions
    process = run_cli("article", "--profile", "smoke", "--out", output_directory)
    assert process.returncode == 0, process.stderr
    text = extract_page_text(output_directory / "site/index.html")
    results, studies = (read_record(output_directory, name) for name in ("results", "studies"))
    for method in METHODS:
        assert f"{results['scores']['test'][method]['l1']:.4f} ± " in text
        assert f"{studies['layout'][method]:.1f} ± " in text


@pytest.fixture
def output_directory(studies_directory, tmp_path, monkeypatch):
    """A copy of the results, and of the article's sources, both of which a test may edit."""
    shutil.copytree(article.SOURCE_DIRECTORY, tmp_path / "sources")
    monkeypatch.setattr(article, "SOURCE_DIRECTORY", tmp_path / "sources")
    unused = shutil.ignore_patterns("runs", "trials", "cache")
    return shutil.copytree(studies_directory, tmp_path / "out", ignore=unused)


def test_the_text_follows_the_results_and_escapes_user_supplied_names(output_directory):
    name = """<img src=x> "a" 'b' $c$ {{< var size >}} *d* | @e -- f_g_ #h"""
    results = read_record(output_directory, "results")
    results["scores"]["test"]["color"] |= {"l1": -9, "psnr": 777, "lpips": -9, "kid": -9}
    results["provenance"] |= {"data": name, "built_in_data": False, "backbone": "user/model"}
    results["scenes"]["val"] = results["examples"][:1] = [name]
    results["margins"]["test"] = {
        metric: {"color": dict.fromkeys(METHODS, 1)} for metric in METRICS
    }
    stale_studies = read_record(output_directory, "studies") | {"inputs": "other runs"}
    (output_directory / "studies.json").write_text(json.dumps(stale_studies))
    (output_directory / "results.json").write_text(json.dumps(results))
    page_path = article.build_article(output_directory)
    text = extract_page_text(page_path)
    assert "LPIPS and KID, Colour curves is significantly better than every other method." in text
    assert text.count(name) == 2 and "<img src=x>" not in page_path.read_text()
    assert "stand-in" not in text and "miniature" not in text
    assert "Does it flicker?" not in text
    assert not (output_directory / "site/notebooks/07_studies.html").exists()


def test_broken_references_fail_the_build_and_keep_the_old_site(output_directory):
    page_before = (output_directory / "site/index.html").read_bytes()
    with (article.SOURCE_DIRECTORY / "slides.qmd").open("a") as file:
        file.write("\n\n{{< var unknown >}} ![](missing.png)\n")
    with (article.SOURCE_DIRECTORY / "index.qmd").open("a") as file:
        file.write("\n\n@fig-absent, [@nobody2020], [link](missing.html).\n")
    with pytest.raises(Sim2RealError, match="nobody2020"):
        article.build_article(output_directory)
    (article.SOURCE_DIRECTORY / "index.qmd").write_text("@fig-absent, [link](missing.html).\n")
    with pytest.raises(Sim2RealError) as error:
        article.build_article(output_directory)
    for name in ("fig-absent", "unknown", "missing.png", "missing.html"):
        assert name in str(error.value)
    assert (output_directory / "site/index.html").read_bytes() == page_before


CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: content[:100] + bytes(64) + content[164:],
    "other JSON": lambda content: b'{"nbformat": 4, "format": "?"}',
}


@pytest.mark.parametrize(
    "pattern",
    [
        "results.json",
        "studies.json",
        "notebooks/inputs.json",
        "notebooks/03_pix2pix.ipynb",
        "notebooks/07_studies.ipynb",
        "evaluations/{data}/real-1.png",
        "evaluations/{unet}/generated-0.png",
        "evaluations/{unet}/preview-2.png",
    ],
)
def test_a_corrupt_input_of_the_article_is_named_with_the_next_step(output_directory, pattern):
    path = output_directory / pattern.format(**read_record(output_directory, "results")["pictures"])
    content, page_before = path.read_bytes(), (output_directory / "site/index.html").read_bytes()
    for corrupt in CORRUPTIONS.values():
        path.write_bytes(corrupt(content))
        with pytest.raises(Sim2RealError, match=rf"(?s){re.escape(str(path))}.*`make \w+`"):
            article.build_article(output_directory)
    assert (output_directory / "site/index.html").read_bytes() == page_before


def test_a_corrupt_figure_in_an_executed_notebook_is_named(output_directory):
    path = output_directory / "notebooks/03_pix2pix.ipynb"
    path.write_text(re.sub(r'("image/png": ".{200})[^"]*', r"\1", path.read_text(), count=1))
    with pytest.raises(Sim2RealError, match=r"03_pix2pix\.ipynb is corrupt"):
        article.build_article(output_directory)


@pytest.mark.parametrize(
    "pattern",
    ["results.json", "notebooks/inputs.json", "notebooks/02_unet.ipynb", "*/*/real-1.png"],
)
def test_a_missing_input_of_the_article_is_named(output_directory, pattern):
    for path in output_directory.glob(pattern):
        path.unlink()
    file_name = re.escape(pattern.rpartition("/")[2])
    with pytest.raises(Sim2RealError, match=rf"{file_name} (is missing|does not exist).*`make "):
        article.build_article(output_directory)


def test_truncated_files_are_rebuilt_without_training(report_directory, studies_directory):
    """The fixture truncates them between `make report` and `make studies`."""
    expected, actual = (read_record(d, "results") for d in (report_directory, studies_directory))
    for split, scores in expected["scores"].items():
        assert {method: actual["scores"][split][method] for method in scores} == scores
    assert not list(studies_directory.rglob("*.earlier-*"))
