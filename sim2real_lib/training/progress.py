"""Live progress: a bar in a terminal, and one self-updating panel in JupyterLab."""

import base64
import html
import io
import sys
import time
from collections import Counter
from collections.abc import Callable

from IPython.display import HTML, display
from torch import Tensor
from tqdm import tqdm

from sim2real_lib.devices import get_distributed_state, is_interactive_notebook
from sim2real_lib.images import to_image

PREVIEW_SECONDS = 3


class Progress:
    def __init__(
        self, title: str, start_step: int, step_count: int, render_preview: Callable[[], Tensor]
    ) -> None:
        """`render_preview` returns a uint8 image (3, H, W) of the current translator's output."""
        self.render_preview, self.preview_time = render_preview, 0.0
        self.panel = display(HTML(""), display_id=True) if is_interactive_notebook() else None
        is_terminal = sys.__stderr__ is not None and sys.__stderr__.isatty()
        self.bar = tqdm(
            desc=title,
            initial=start_step,
            total=step_count,
            unit="step",
            file=io.StringIO() if self.panel else sys.__stderr__,
            mininterval=0.2 if is_terminal else 20,  # a log file keeps every line
            maxinterval=60,
            smoothing=0,  # steps are reported in bursts
            disable=not get_distributed_state().is_main_process,
        )

    def report_step(self, losses: dict[str, float]) -> None:
        totals: Counter[str] = Counter()
        for name, value in losses.items():
            totals.update({name.partition(".")[0]: value})
        self.bar.set_postfix(dict(totals), refresh=False)
        self.bar.update()
        is_due = time.monotonic() > self.preview_time + PREVIEW_SECONDS
        if self.panel and (is_due or self.bar.n == self.bar.total):
            to_image(self.render_preview()).save(png := io.BytesIO(), "png")
            encoded = base64.b64encode(png.getvalue()).decode()
            self.panel.update(
                HTML(
                    f"<pre>{html.escape(str(self.bar))}</pre>"
                    f'<img src="data:image/png;base64,{encoded}" style="width:54em;max-width:100%"'
                    ' alt="A validation frame: synthetic, its current translation, and real">'
                )
            )
            self.preview_time = time.monotonic()

    def close(self) -> None:
        self.bar.close()
