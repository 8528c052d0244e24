"""Assemble the page, PDF and slides from the results, example images and executed notebooks."""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import jinja2
from markupsafe import Markup

from sim2real_lib.errors import Sim2RealError
from sim2real_lib.evaluation.results import Results, Studies, read_results, read_studies
from sim2real_lib.files import acquire_lock, find_source_directory
from sim2real_lib.methods import METHODS
from sim2real_lib.reporting import notebooks, variables
from sim2real_lib.reporting.article_images import JPEG_OPTIONS, ArticleImages
from sim2real_lib.reporting.charts import plot_article_charts
from sim2real_lib.reporting.figures import save_figure
from sim2real_lib.reporting.quarto import render_project
from sim2real_lib.reporting.tables import escape_markdown

SOURCE_DIRECTORY = find_source_directory("report")
NOTEBOOK_INPUTS_FILE = "notebooks/inputs.json"  # `Results.inputs` when the notebooks last ran


def build_article(output_directory: Path) -> Path:
    """Render into site/, which changes only if the new pages pass their checks."""
    if not output_directory.exists():
        read_results(output_directory)  # raises, before the lock would create the directory
    with acquire_lock(output_directory / "notebooks", f"rendering {output_directory / 'site'}"):
        return render_site(output_directory)


def render_site(output_directory: Path) -> Path:
    results = read_results(output_directory)
    check_notebook_inputs(output_directory / NOTEBOOK_INPUTS_FILE, results)
    executed_paths = {
        source_path: notebooks.get_executed_path(source_path, output_directory)
        for source_path in notebooks.list_notebooks()
    }
    has_companions = all(path.exists() for path in executed_paths.values())
    studies = read_studies(output_directory, results) if has_companions else None
    source_paths = notebooks.list_notebooks(companions=studies is not None)
    provenance, site_directory = results.provenance, output_directory / "site"

    # Not under output_directory: Quarto would parse brackets or braces in its path as a glob.
    with TemporaryDirectory() as temporary_directory:
        project = Path(temporary_directory, "article")
        shutil.copytree(SOURCE_DIRECTORY, project, copy_function=shutil.copyfile)
        (figure_directory := project / "figures").mkdir()
        images = ArticleImages(output_directory, results)
        images.save_images(figure_directory)
        for executed_path in map(executed_paths.__getitem__, source_paths):
            notebook, figures = notebooks.read_executed_notebook(executed_path)
            published_path = project / "notebooks" / executed_path.name
            notebooks.publish_notebook(
                notebook, published_path, provenance.profile, provenance.data
            )
            for name, image in figures.items():
                image.save(figure_directory / f"{name}.jpg", **JPEG_OPTIONS)
        for name, chart in plot_article_charts(results, studies).items():
            save_figure(chart, figure_directory / f"{name}.svg")
        for name, content in generate_text_files(results, studies, images).items():
            (project / name).write_text(content + "\n", encoding="utf-8")
        rendered_directory = render_project(project)

        for source_path in executed_paths.keys() - source_paths:  # their pages show earlier runs
            (site_directory / "notebooks" / f"{source_path.stem}.html").unlink(missing_ok=True)
        # Merged into the existing site, which may hold files that the user added for publishing.
        embedded = shutil.ignore_patterns("figures")
        shutil.copytree(rendered_directory, site_directory, ignore=embedded, dirs_exist_ok=True)
    return site_directory / "index.html"


def check_notebook_inputs(path: Path, results: Results) -> None:
    """Raise unless the executed notebooks show the same runs as `results`."""
    advice = "Run `make report` with the same options: it reuses the finished runs."
    try:
        notebook_inputs = json.loads(path.read_bytes())
    except FileNotFoundError as error:
        raise Sim2RealError(f"{path} is missing. {advice}") from error
    except ValueError as error:
        raise Sim2RealError(f"{path} is corrupt or truncated ({error}). {advice}") from error
    if notebook_inputs != results.inputs:
        raise Sim2RealError(
            f"According to {path}, the executed notebooks, which supply some figures, show other "
            f"runs than results.json. {advice}"
        )


def generate_text_files(
    results: Results, studies: Studies | None, images: ArticleImages
) -> dict[str, str]:
    """Return the content of each generated file, by its path in the Quarto project."""
    methods = [
        {
            "name": name,
            "title": title,
            "caption": variables.describe_checkpoint(results, name),
            "steps": [*images.find_previews(name)],
            "selected_step": results.runs[name].selected_step,
        }
        for name, title in images.method_titles.items()
    ]
    values = variables.build_variables(results, studies)
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(SOURCE_DIRECTORY), autoescape=True
    )
    # Unlike HTML escaping, character references also keep Quarto from parsing a shortcode.
    templates.filters["escape_markdown"] = lambda value: Markup(escape_markdown(value))
    views, diagrams = (
        vars(templates.get_template(name).module)
        for name in ("views.html.jinja", "diagrams.svg.jinja")
    )
    width, height = images.read_example("synthetic", "large").size
    includes = variables.build_includes(results, studies) | {
        "slider": views["render_slider"](values["opening"], width / height),
        "selector": views["render_selector"](results.examples, methods),
        "scrubber": views["render_scrubber"](methods),
        "notebooks": "\n".join(
            f"- [Notebook {notebooks.read_heading(path)}](notebooks/{path.stem}.html)"
            for path in notebooks.list_notebooks(companions=studies is not None)
        ),
    }
    conditions = variables.build_conditions(results, studies)
    conditions["previews"] = any(method["steps"] for method in methods)
    return {
        "_variables.yml": json.dumps(values, ensure_ascii=False),  # JSON is a subset of YAML
        "_conditions.yml": json.dumps({"run": conditions}),
        **{f"_{name}.md": markdown for name, markdown in includes.items()},
        **{
            f"figures/{name}.svg": diagrams[f"draw_{name}"](method.color)
            for name, method in METHODS.items()
            if f"draw_{name}" in diagrams
        },
    }
