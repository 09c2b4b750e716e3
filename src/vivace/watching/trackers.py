"""The trackers that --track names. Each library is set to take nothing by itself: no code, command line or output."""

import html
import importlib
import os
import re
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from PIL import Image

from vivace.errors import require

PROJECT = "vivace"


class Run(NamedTuple):
    name: str
    folder: Path  # for the tracker's own files
    record: Mapping[str, Any]
    step: int  # where this start takes the run up
    began: float  # when the command did, as Unix time
    monitor: str
    eval_samples: int

    def settings(self) -> dict[str, Any]:
        return {"recipe": self.record["recipe"], **self.record["settings"]}


def numbers_in(row: Mapping[str, Any]) -> dict[str, float]:
    """A row of metrics.jsonl, with names such as train/loss."""
    flat: dict[str, Any] = {}
    for name, value in row.items():
        flat |= {f"{name}/{key}": item for key, item in value.items()} if isinstance(value, Mapping) else {name: value}
    return {name: float(v) for name, v in flat.items() if isinstance(v, int | float) and name not in ("step", "format")}


class Tracker:
    """It is made, called and closed in a thread of its own."""

    module: ClassVar[str | None] = None
    # Read by the library as it is imported. The user's own values win.
    environment: ClassVar[Mapping[str, str]] = {}

    @classmethod
    def load(cls, extra: str) -> None:
        os.environ.update({name: value for name, value in cls.environment.items() if name not in os.environ})
        if cls.module:
            require(cls.module, extra)

    def __init__(self, run: Run) -> None:
        raise NotImplementedError

    def log(self, row: Mapping[str, Any], moment: float) -> None:
        raise NotImplementedError

    def show(self, samples: Image.Image | str, step: int) -> None:
        """Sample predictions."""

    def close(self, result: Mapping[str, Any] | None, moment: float) -> None:
        raise NotImplementedError


class TensorBoard(Tracker):
    module = "tensorboard"

    def __init__(self, run: Run) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Purging hides what an earlier start logged after its last checkpoint.
        self.writer = SummaryWriter(str(run.folder / "tensorboard"), purge_step=run.step + 1, flush_secs=10)
        self.write("settings", "\n".join(f"{name}: {value}" for name, value in run.settings().items()), run.step)

    def write(self, tag: str, text: str, step: int) -> None:
        # TensorBoard reads Markdown, and leaves an indented block as it is.
        self.writer.add_text(tag, textwrap.indent(text, "    "), step)

    def log(self, row: Mapping[str, Any], moment: float) -> None:
        for name, value in numbers_in(row).items():
            self.writer.add_scalar(name, value, row["step"], moment)

    def show(self, samples: Image.Image | str, step: int) -> None:
        if isinstance(samples, str):
            self.write("predictions", samples, step)
        else:
            self.writer.add_image("predictions", np.array(samples), step, dataformats="HWC")

    def close(self, result: Mapping[str, Any] | None, moment: float) -> None:
        self.writer.close()


class MLflow(Tracker):
    module = "mlflow"
    # It would print the server's URL with its password.
    environment = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true"}  # noqa: RUF012

    def __init__(self, run: Run) -> None:
        self.mlflow = mlflow = importlib.import_module("mlflow")
        self.client = client = mlflow.MlflowClient()
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
        known = client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else client.create_experiment(name)
        earlier = client.search_runs([experiment], f"tags.vivace_id = '{run.record['id']}'")
        found = earlier or [client.create_run(experiment, tags={"vivace_id": run.record["id"]}, run_name=run.name)]
        self.id = found[0].info.run_id
        client.update_run(self.id, "RUNNING")
        client.log_batch(self.id, params=[mlflow.entities.Param(k, str(v)) for k, v in run.settings().items()])

    def log(self, row: Mapping[str, Any], moment: float) -> None:
        allowed = {re.sub(r"[^/\w.\- ]", "_", name): value for name, value in numbers_in(row).items()}
        metrics = [self.mlflow.entities.Metric(*pair, int(moment * 1000), row["step"]) for pair in allowed.items()]
        self.client.log_batch(self.id, metrics)

    def show(self, samples: Image.Image | str, step: int) -> None:
        if isinstance(samples, str):
            self.client.log_text(self.id, samples, f"predictions/step-{step:08d}.txt")
        else:
            self.client.log_image(self.id, samples, f"predictions/step-{step:08d}.png")

    def close(self, result: Mapping[str, Any] | None, moment: float) -> None:
        self.client.set_terminated(self.id, "FINISHED" if result else "KILLED")


class WandB(Tracker):
    module = "wandb"
    # With no limit, it holds the process at exit until all is uploaded.
    environment = {"WANDB_ERROR_REPORTING": "false", "WANDB_FINISH_TIMEOUT": "100"}  # noqa: RUF012

    def __init__(self, run: Run) -> None:
        self.wandb = wandb = importlib.import_module("wandb")
        self.run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", PROJECT),
            name=os.environ.get("WANDB_NAME", run.name),
            id=run.record["id"],
            resume="allow" if run.step else None,
            reinit="create_new",
            dir=run.folder,
            config=run.settings(),
            settings=wandb.Settings(console="off", save_code=False, disable_git=True, x_disable_meta=True, quiet=True),
        )
        # Its own step may never go back, and a resumed run's does.
        self.run.define_metric("*", step_metric="step")

    def log(self, row: Mapping[str, Any], moment: float) -> None:
        self.run.log(numbers_in(row) | {"step": row["step"]})

    def show(self, samples: Image.Image | str, step: int) -> None:
        if isinstance(samples, str):
            shown = self.wandb.Html(f"<pre>{html.escape(samples)}</pre>")
        else:
            shown = self.wandb.Image(samples)
        self.run.log({"predictions": shown, "step": step})

    def close(self, result: Mapping[str, Any] | None, moment: float) -> None:
        self.run.finish(0 if result else 1)


class Comet(Tracker):
    module = "comet_ml"
    environment = {"COMET_DISABLE_AUTO_LOGGING": "1", "COMET_ERROR_TRACKING_ENABLE": "false"}  # noqa: RUF012

    def __init__(self, run: Run) -> None:
        comet = importlib.import_module("comet_ml")
        off = ("log_code", "log_graph", "parse_args", "log_git_metadata", "log_git_patch", "log_env_details")
        config = comet.ExperimentConfig(
            name=run.name,
            offline_directory=os.environ.get("COMET_OFFLINE_DIRECTORY", str(run.folder / "comet")),
            display_summary_level=0,
            **dict.fromkeys((*off, "auto_output_logging", "auto_param_logging", "auto_metric_logging"), False),
        )
        project = os.environ.get("COMET_PROJECT_NAME", PROJECT)
        self.experiment = comet.start(project_name=project, experiment_key=run.record["id"], experiment_config=config)
        self.experiment.log_parameters(run.settings())

    def log(self, row: Mapping[str, Any], moment: float) -> None:
        self.experiment.log_metrics(numbers_in(row), step=row["step"])

    def show(self, samples: Image.Image | str, step: int) -> None:
        if isinstance(samples, str):
            self.experiment.log_text(samples, step)
        else:
            self.experiment.log_image(samples, "predictions", step=step)

    def close(self, result: Mapping[str, Any] | None, moment: float) -> None:
        self.experiment.end()
