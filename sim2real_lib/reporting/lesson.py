"""What the notebooks use to display source code, images and scores, and to train a trial."""

import inspect
import io
import textwrap
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from IPython.display import Image, Markdown, display
from matplotlib.figure import Figure

from sim2real_lib.methods import METHODS
from sim2real_lib.metrics.batches import Translations
from sim2real_lib.models.translator import Translator, translate_frames
from sim2real_lib.reporting.figures import image_grid, save_figure
from sim2real_lib.reporting.tables import METRIC_TITLES, format_trials_table, get_method_title
from sim2real_lib.training.experiment import Experiment
from sim2real_lib.training.recipe import Recipe
from sim2real_lib.training.run import Run


def show_source(*definitions: Any) -> None:
    """Display the library's source, so that a notebook cannot diverge from the code that runs."""
    sources = (textwrap.dedent(inspect.getsource(definition)) for definition in definitions)
    display(Markdown(f"```python\n{'\n\n'.join(sources)}```"))


def show(figure: Figure, alt: str, name: str = "") -> None:
    """Display `figure` with the alt text `alt`. The article can embed it as figures/<name>.jpg."""
    buffer = io.BytesIO()
    save_figure(figure, buffer, format="png", dpi=120)
    width = round(100 * figure.get_figwidth())
    display(Image(buffer.getvalue(), alt=alt, width=width), metadata={"figure": name})


def show_translations(
    experiment: Experiment, translators: Mapping[str, Translator], name: str = ""
) -> None:
    """Display the three fixed validation examples: synthetic, each translation, and real."""
    val = experiment.frames["val"]
    indices = val.select_example_indices()
    synthetic, real = val.synthetic[indices], val.real[indices]
    columns = {}
    for key, translator in translators.items():
        title = get_method_title(key, experiment.settings.turbo.backbone) if key in METHODS else key
        columns[title] = translate_frames(translator, synthetic, experiment.device)
        translator.cpu()  # a GPU may not hold several copies of SD-Turbo
    figure = image_grid({"Synthetic": synthetic, **columns, "Real": real})
    show(figure, f"Three validation frames: synthetic, {', '.join(columns)}, and real.", name)


def show_scores(experiment: Experiment, translators: Mapping[str, Translator]) -> None:
    """Display each translator's scores on val, so that an exercise never uses the test split."""
    synthetic = experiment.frames["val"].synthetic
    generated = {
        name: Translations(translator, synthetic, experiment.device)
        for name, translator in translators.items()
    }
    display(Markdown(format_trials_table("On val", experiment.scorer("val")(generated))))
    for translator in translators.values():
        translator.cpu()


def try_out(experiment: Experiment, recipe: Recipe, name: str, steps: int = 0) -> Translator:
    """Train `recipe` as the trial `name`, for at most `steps` steps (0: its whole schedule)."""
    assert recipe.schedule is not None
    step_count = recipe.schedule.count_steps(len(experiment.frames["train"]))
    overrides = {"steps": min(steps or step_count, step_count), "epochs": None, "checkpoints": 1}
    recipe = replace(recipe, schedule=recipe.schedule.model_copy(update=overrides), select_by=None)
    run = experiment.fit(recipe, experiment.get_trial_run(name))
    return run.translator(like=recipe.translator)


def show_selection(run: Run) -> None:
    """Display which checkpoint of `run` was selected, and by which validation metric."""
    record = run.record
    metric, selected = record.select_by, record.selected
    assert metric is not None and selected is not None
    display(
        Markdown(
            f"Of {len(run.history)} checkpoint(s) in {record.steps:,} steps, the one at step "
            f"{selected.step:,} has the lowest {METRIC_TITLES[metric]} on val: "
            f"{selected.val[metric]:.4f}. We select that one."
        )
    )
