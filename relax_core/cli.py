"""The `relax` command. Each command imports what it needs, so that the light ones answer at once."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from relax_core.errors import RunError, Stopped, UserError
from relax_core.orphans import LAUNCHER_PID, end_with_launcher

if TYPE_CHECKING:
    from relax_core.config import Config

# Compiled kernels are worth keeping past a reboot, which torch's default folder does not survive.
COMPILE_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "relax" / "compiled"

CPU_TUNING = {
    # By default torch's threads spin for milliseconds, and one other busy process then slows a run twentyfold.
    "GOMP_SPINCOUNT": "2000",
    "KMP_BLOCKTIME": "1",
    # With the engine's threads beside the trainer's they would hardly spin at all, and sleep between small operations.
    "OMP_WAIT_POLICY": "ACTIVE",
    # oneDNN keeps a kernel for each shape, and packed micro-batches seldom have the same one twice.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "192",
    "LRU_CACHE_CAPACITY": "8",
}


def main(arguments: Sequence[str] | None = None) -> int:
    end_with_launcher()
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(COMPILE_CACHE))
    for name, value in CPU_TUNING.items():
        os.environ.setdefault(name, value)
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        parsed = _parsed(sys.argv[1:] if arguments is None else arguments)
        return parsed.command(parsed) or 0
    except (UserError, RunError) as error:
        _report(f"error: {error}")
        return 2 if isinstance(error, UserError) else 1
    except Stopped as stop:
        return 128 + stop.signal
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _report(message: str) -> None:
    if LAUNCHER_PID in os.environ and "RANK" in os.environ:
        from relax_core.launcher import is_first_to_report

        if not is_first_to_report(message):
            return
    print(message, file=sys.stderr)


def _parsed(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _parser(arguments[0] if arguments else "")
    # argparse leaves over the settings that follow a flag.
    parsed, rest = parser.parse_known_args(arguments)
    if rest and (not hasattr(parsed, "settings") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    parsed.settings = getattr(parsed, "settings", []) + rest
    return parsed


def _parser(chosen: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="relax", description="Post-train a model from one config.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command, summary in (
        ("train", _train, "train a model"),
        ("check", _check, "validate the config, data and rewards; load no weights"),
        ("data", _data, "show which tokens of each row are trained"),
        ("eval", _evaluate, "measure a model, or the one that a run folder ended with"),
    ):
        sub = commands.add_parser(name, help=summary, usage=f"relax {name} [CONFIG] [key=value ...]")
        sub.add_argument("settings", nargs="*", help="a YAML file, then overrides such as optim.lr=1e-5")
        sub.set_defaults(command=command)
    commands.choices["data"].add_argument("--json", action="store_true", help="print a line of JSON for every row")
    commands.choices["data"].add_argument("--rows", type=int, help="stop after this many (default: 5; all with --json)")
    commands.choices["eval"].add_argument("--predictions", metavar="FILE", help="write each row's result as JSONL")
    sub = commands.add_parser("compare", help="exit with 0 if two runs are equal, else name the first difference")
    sub.add_argument("runs", nargs=2, metavar="RUN", help="a run folder")
    sub.set_defaults(command=_compare)
    sub = commands.add_parser("export", help="write a run's model as a folder that transformers loads")
    sub.add_argument("run", metavar="RUN", help="a run's folder")
    sub.add_argument("out", metavar="OUT", help="the folder to write")
    sub.add_argument("settings", nargs="*", metavar="key=value", help="such as model.path, if the base has moved")
    form = sub.add_mutually_exclusive_group()
    form.add_argument("--adapter", action="store_true", help="write a LoRA run's peft adapter, not the merged model")
    form.add_argument("--float32", action="store_true", help="do not round trained weights to the compute precision")
    sub.set_defaults(command=_export)
    sub = commands.add_parser("hooks", help="list the installed components")
    sub.add_argument("--json", action="store_true", help="print one JSON object")
    sub.set_defaults(command=_hooks)
    sub = commands.add_parser("options", help="list the settings, with their defaults")
    sub.add_argument("section", nargs="?", help="such as optim, or task for the settings of every task")
    sub.set_defaults(command=_options)
    sub = commands.add_parser("new-plugin", help="write an installable plugin, with tests, in the current folder")
    sub.add_argument("kind", metavar="KIND", help="bridge, estimator, dialect, weight_sync or engine")
    sub.add_argument("name", metavar="NAME", help="the name that a config chooses it by")
    sub.set_defaults(command=_new_plugin)
    if chosen not in commands.choices:
        _add_commands_of_plugins(commands, chosen)
    return parser


def _add_commands_of_plugins(commands: argparse._SubParsersAction[argparse.ArgumentParser], chosen: str) -> None:
    from relax_core.registry import OUR_PACKAGES, Registry

    registry = Registry()
    for entry in registry.entries["command"]:
        if entry.component.name not in commands.choices:
            summary = entry.component.summary
            commands.add_parser(entry.component.name, help=summary.replace("%", "%%"), description=summary)
    if chosen in commands.choices or ("command", chosen) in OUR_PACKAGES:
        command = registry.load("command", chosen)()
        command.add_arguments(commands.choices[chosen])
        commands.choices[chosen].set_defaults(command=command.run)


def _config(settings: list[str]) -> Config:
    from relax_core.config_parser import load_config

    if settings and ("=" not in settings[0] or os.path.isfile(settings[0])):
        return load_config(settings[0], settings[1:])
    return load_config(None, settings)


def _config_of_run(settings: list[str]) -> Config | None:
    """If the first word is a run's folder: its config, with the model that it ended with."""
    from relax_core.config_parser import load_config
    from relax_core.run_folder import CONFIG, MODEL, STATUS, read_status
    from relax_core.storage.runs import readable_run

    if not settings or not os.path.isdir(folder := readable_run(settings[0], CONFIG, STATUS, MODEL)):
        return None
    run, *overrides = settings
    keys = {override.partition("=")[0] for override in overrides}
    # A run that is being taken further still holds the model of its earlier end.
    if "model.path" not in keys and read_status(folder).get("stage", "finished") != "finished":
        raise UserError(
            f"{run} has not finished. To measure its newest weights, run `relax export {run} OUT`, "
            f"and then `relax eval {run} model.path=OUT`."
        )
    # A file that the command names is measured whole, in place of the rows that the run held out.
    cleared = ["eval.path=null", "eval.holdout=0"] if keys & {"data.path", "eval.path"} else []
    return load_config(folder / CONFIG, [f"model.path={json.dumps(str(folder / MODEL))}", *cleared, *overrides])


def _train(parsed: argparse.Namespace) -> int:
    config = _config(parsed.settings)
    if "RANK" not in os.environ:
        from relax_core.config_parser import build
        from relax_core.registry import Registry

        options = dict(config.launcher)
        launcher = build(Registry(), "launcher", str(options.pop("name", None) or "local"), options, key="launcher")
        if (code := launcher.run(config, ["train", *parsed.settings])) is not None:
            return code
    from relax_core.loop import train

    train(config)
    return 0


def _compare(parsed: argparse.Namespace) -> int:
    from relax_core.compare import first_difference
    from relax_core.storage.runs import readable_run

    difference = first_difference(*map(readable_run, parsed.runs))
    print(f"The runs first differ at {difference}" if difference else "The weights, rollouts and metrics are equal.")
    return 1 if difference else 0


def _check(parsed: argparse.Namespace) -> None:
    config = _config(parsed.settings)
    from relax_core.loop import check

    print(*check(config), "The config, the data and the rewards are in order.", sep="\n")


def _data(parsed: argparse.Namespace) -> None:
    config = _config(parsed.settings)
    from relax_core.job import Job
    from relax_core.preview import as_json, as_text

    job = Job(config)
    count = max(parsed.rows, 0) if parsed.rows is not None else None if parsed.json else 5
    rows, tokenizer = islice(job.task.preview(job), count), job.model.tokenizer
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    for line in as_json(rows, tokenizer) if parsed.json else as_text(rows, tokenizer, colour=colour):
        print(line)


def _evaluate(parsed: argparse.Namespace) -> None:
    config = _config_of_run(parsed.settings) or _config(parsed.settings)
    from relax_core.loop import evaluate
    from relax_core.run_logs import write_lines

    output = Path(parsed.predictions) if parsed.predictions else None
    if output and (output.exists() or not output.parent.is_dir()):
        raise UserError(f"--predictions: {output} must be a new file in a folder that exists.")
    report = evaluate(config)
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(report.metrics, indent=2))
        if output:
            write_lines(output, "x", report.records)
            if report.picture:
                Path(f"{output}.png").write_bytes(report.picture)


def _export(parsed: argparse.Namespace) -> None:
    from relax_core.export.command import export

    source = export(parsed.run, parsed.out, parsed.settings, adapter=parsed.adapter, float32=parsed.float32)
    print(f"Wrote {parsed.out} from {source}.")


def _hooks(parsed: argparse.Namespace) -> None:
    from relax_core.hookspecs import HOOKS
    from relax_core.registry import Registry

    registry = Registry()
    listing = {
        hook: [{"name": e.component.name, "package": e.package, "summary": e.component.summary} for e in entries]
        for hook, entries in zip(HOOKS.values(), registry.entries.values(), strict=True)
    }
    if parsed.json:
        print(json.dumps(listing, indent=2))
    else:
        for hook, rows in listing.items():
            print(hook, *(f"  {row['name']:<23} {row['package']:<12} {row['summary']}" for row in rows), sep="\n")
    for package, why in registry.broken.items():
        print(f"broken: {package}: {why}", file=sys.stderr)
    for kind in HOOKS:
        for name in registry.names(kind):
            registry.find(kind, name)  # Raises for a name that two packages claim.


def _options(parsed: argparse.Namespace) -> None:
    from relax_core.reference import describe_options

    print(*describe_options(parsed.section), sep="\n")


def _new_plugin(parsed: argparse.Namespace) -> None:
    from relax_core.scaffold import write_plugin

    folder = write_plugin(parsed.kind, parsed.name, Path())
    print(f"Wrote {folder}. Install and test it with:", f"  pip install -e './{folder}[test]'", sep="\n")
    print(f"  pytest {folder}")
