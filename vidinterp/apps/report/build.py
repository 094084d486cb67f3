"""Building a report: validate the inputs, run the jobs, execute the notebooks, write the page."""

import platform
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from vidinterp.annotations.labels import MaskLabels, detect_label_type
from vidinterp.apps.report import output
from vidinterp.apps.report.config import ReportConfig, read_config, run_configured_jobs
from vidinterp.apps.report.execution import execute_notebooks
from vidinterp.apps.report.plan import INPUT_PARAMETERS, plan_notebooks
from vidinterp.data.columns import is_in
from vidinterp.errors import InputError
from vidinterp.finterp.table_runs import create_table_run, is_prefix_table
from vidinterp.labeling.studies.results import Study
from vidinterp.runs.base import Run, RunDirectory
from vidinterp.runs.run import ScanRun
from vidinterp.utils.files import compute_short_hash, get_version
from vidinterp.utils.formatting import get_short_names, shorten_paths
from vidinterp.utils.job_directory import JobDirectory
from vidinterp.utils.log import logger
from vidinterp.utils.resources import get_worker_info
from vidinterp.utils.validation import check_limit
from vidinterp.widgets.inputs import validate_input_paths

_RECORDED_PACKAGES = ("numpy", "scipy", "pandas", "av", "matplotlib", "plotly", "papermill")


def build_report(
    sources: list[Path],
    output_directory: Path,
    *,
    parameters: Mapping[str, Any] = {},
    notebook_names: Sequence[str] = (),
    title: str | None = None,
    timeout_seconds: int = 600,
    **input_paths: Path | None,
) -> tuple[list[ScanRun], list[Path]]:
    """Write the report of `sources`: runs, prefixes tables, studies and one TOML file at most.

    Every rank runs the configured jobs, and rank 0 writes the report. `parameters` go to the
    notebooks. `input_paths` (videos, labels, picks, truth, hierarchy) override those of the runs.
    Return the configured scans, and the directories of the classifiers fine-tuned for them.
    """
    check_limit(timeout_seconds, "timeout")
    config_paths = [path for path in sources if path.suffix.lower() == ".toml"]
    if len(config_paths) > 1:
        raise InputError(f"{config_paths[1]} is a second configuration. A report takes one.")
    config = read_config(config_paths[0]) if config_paths else ReportConfig()

    # All validation precedes the jobs, which may take hours.
    inputs = _group_inputs(config, [path for path in sources if path not in config_paths])
    runs = inputs["runs"] + inputs["rounds"]
    existing_runs = [path for path in runs if RunDirectory(path).header_path.exists()]
    overrides = validate_input_paths(existing_runs, **input_paths)
    names = {path: name for name, path in get_short_names(inputs["runs"]).items()}
    hierarchies = {names[scan.out]: scan.hierarchy for scan in config.scan if scan.hierarchy}
    parameters = {**config.parameters, **parameters}
    notebooks = plan_notebooks(
        notebook_names, inputs | {"hierarchies": hierarchies}, overrides, parameters
    )
    output.check_report_directory(output_directory, [*chain(*inputs.values())])

    scans = run_configured_jobs(config)
    if get_worker_info().rank == 0:
        header = _describe_report(inputs, title or config.title, parameters | overrides)
        with output.stage_report(output_directory, header) as staging_directory:
            executed = execute_notebooks(notebooks, staging_directory, timeout_seconds)
            output.write_page(executed, header, staging_directory)
        logger.info(f"{output_directory} holds {output.summarize_contents(executed)}.")
    return scans, config.classifier_directories


def _group_inputs(config: ReportConfig, directories: list[Path]) -> dict[str, list[Path]]:
    """Group the directories of `config`, which need not exist yet, and `directories` by kind."""
    kinds = {scan.out: "scan" for scan in config.scan}
    for study in config.study:
        kinds[study.out] = "masks" if detect_label_type(study.truth) is MaskLabels else "boxes"
    for path in dict.fromkeys((*config.runs, *directories)):
        if is_prefix_table(path):
            kinds[create_table_run(path).path] = "scan"
        elif JobDirectory(path, "study").header_path.exists():
            kinds[path.resolve()] = Study(path).truth
        else:
            kinds[path.resolve()] = RunDirectory(path).read_header()["kind"]
    if not kinds:
        raise InputError("The configuration has no input. Add runs, a [[scan]] or a [[study]].")
    return {
        parameter: [path for path in kinds if kinds[path] == kind]
        for kind, parameter in INPUT_PARAMETERS.items()
    }


def _describe_report(
    inputs: dict[str, list[Path]], title: str, parameters: dict[str, Any]
) -> dict[str, Any]:
    """Return the content of report.json: inputs, parameters and versions, with no absolute path."""
    descriptions = [
        {"name": name} | (_describe_study if parameter.endswith("studies") else _describe_run)(path)
        for parameter, paths in inputs.items()
        for name, path in get_short_names(paths).items()
    ]
    versions = {"vidinterp": get_version(), "python": platform.python_version()}
    versions |= {package: version(package) for package in _RECORDED_PACKAGES}
    timestamp = datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC")
    provenance = {"inputs": descriptions, "parameters": parameters, "versions": versions}
    return {"title": title, "made": timestamp, **shorten_paths(provenance)}


def _describe_run(directory: Path) -> dict[str, Any]:
    run = Run(directory)
    if not run.finished:
        raise InputError(f"{directory} has no results. Run its job again to see the errors.")
    videos = run.videos[is_in(run.videos["video"], run.finished.keys())]
    # This covers the settings and each video's content, segment and label, but not its path.
    data_hash = compute_short_hash(sorted(name.inputs for name in run.finished.values()))
    description = {"kind": run.kind, **run.info, "videos": _count_videos(videos), "data": data_hash}
    counts = {"skipped": len(run.failures), "still to do": run.pending_count}
    description |= {key: count for key, count in counts.items() if count}
    return description | _summarize_settings(run.settings)


def _describe_study(directory: Path) -> dict[str, Any]:
    study = Study(directory)
    settings = _summarize_settings(study.settings)
    description = {"kind": "study", **study.info, "videos": _count_videos(study.videos)}
    description |= {"data": compute_short_hash(settings.pop("videos"), settings.pop("truth"))}
    description |= {"seeds": study.rounds["seed"].nunique(), "rounds": len(study.rounds)}
    return description | ({"still to do": study.pending} if study.pending else {}) | settings


def _count_videos(videos: pd.DataFrame) -> int | dict[str, int]:
    """Count the videos, by split if they have splits."""
    if "split" not in videos or videos["split"].isna().all():
        return len(videos)
    return videos["split"].fillna("unassigned").value_counts(sort=False).to_dict()


def _summarize_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Drop the unset settings, and replace the class list by its length."""
    summary = {key: value for key, value in settings.items() if value is not None}
    return summary | ({"classes": len(summary["classes"])} if "classes" in summary else {})
