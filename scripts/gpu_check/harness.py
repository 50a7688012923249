"""What the stages share: the options, the folders, and running commands with a log and a deadline."""

import json
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
GOLDENS = ROOT / "tests" / "goldens"
POLL_SECONDS = 0.02
KILL_SECONDS = 10
# Part of vlft's warning that a fast kernel has been replaced by the conservative path.
REPLACED_KERNEL = "FAILS ITS SELF-TEST"

Json = dict[str, Any]


class Failure(Exception):
    pass


class Skipped(Exception):
    """This machine lacks something that the stage needs."""


@dataclass
class Report:
    """A stage's outcome. The stage fills it in as it runs, so a failure keeps the earlier results."""

    stage: str
    status: str = "not run"
    seconds: float = 0.0
    lines: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    figures: Json = field(default_factory=dict)


@dataclass(frozen=True)
class Output:
    status: int
    stdout: str
    stderr: str

    def cause(self) -> str:
        """vlft's error, or else the last lines."""
        start = self.stderr.find("error: ")
        text = self.stderr[start:] if start >= 0 else "\n".join(self.stderr.splitlines()[-3:])
        return text.strip()[:1000] or f"exit status {self.status}"

    def replaced_kernel(self) -> str | None:
        return next((line for line in self.stderr.splitlines() if REPLACED_KERNEL in line), None)


@dataclass
class Check:
    vlft: Path
    rehearsal: bool
    cases: list[str]
    layers: int | None
    config: Path | None
    overrides: list[str]
    work: Path  # deleted at the end
    results: Path  # goes into the archive
    environment: dict[str, str]
    gpu: Json = field(default_factory=dict)  # what the probe found
    report: Report = field(default_factory=lambda: Report("start"))
    deadline: float = float("inf")

    def note(self, line: str) -> None:
        self.report.lines.append(line)
        say(f"  {line}")

    def fault(self, line: str) -> None:
        self.report.faults.append(line)
        say(f"  FAULT: {line}")

    def result_path(self, name: str) -> Path:
        path = self.results / self.report.stage / name
        path.parent.mkdir(exist_ok=True)
        return path

    def work_path(self, name: str) -> Path:
        return self.work / f"{self.report.stage}-{name}"

    def require_time(self, task: str) -> None:
        if time.monotonic() > self.deadline:
            raise Failure(f"{task} ran out of time")

    @contextmanager
    def half_of_the_time(self) -> Iterator[None]:
        """Limits a block to half of the remaining time, so that the stage can go on after a hang."""
        whole = self.deadline
        self.deadline = (time.monotonic() + whole) / 2
        try:
            yield
        finally:
            self.deadline = self.deadline and whole  # an interruption has set it to zero

    def run(
        self,
        name: str,
        command: Sequence[str | Path],
        variables: Mapping[str, str] | None = None,
        poll: Callable[[], None] = lambda: None,
    ) -> Output:
        """Logs to NAME.out and NAME.err. At the deadline it kills the command and all that it started."""
        self.require_time(name)
        words = list(map(str, command))
        variables = variables or {}
        with self.result_path("commands.txt").open("a") as commands:
            print(f"{name}:", *map("=".join, variables.items()), shlex.join(words), file=commands)
        paths = [self.result_path(f"{name}.{stream}") for stream in ("out", "err")]
        with paths[0].open("w") as stdout, paths[1].open("w") as stderr:
            process = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                env={**self.environment, **variables},
                start_new_session=True,
            )
        try:
            while process.poll() is None:
                self.require_time(name)
                poll()
                time.sleep(POLL_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # a process may be stuck in the driver
                process.wait(KILL_SECONDS)
        poll()
        return Output(process.returncode, *(path.read_text(errors="replace") for path in paths))

    def run_vlft(
        self,
        name: str,
        arguments: Sequence[str | Path],
        settings: Iterable[str],
        variables: Mapping[str, str] | None = None,
        poll: Callable[[], None] = lambda: None,
    ) -> Output:
        """Runs vlft on the GPU. A replaced kernel is a failure, though the conservative path would finish the run."""
        output = self.run(
            name, [self.vlft, *arguments, *set_options(["model.device=cuda", *settings])], variables, poll
        )
        if failure := output.cause() if output.status else output.replaced_kernel():
            raise Failure(f"{name}: {failure}")
        return output

    def train(
        self,
        name: str,
        config: Path,
        settings: Iterable[str],
        variables: Mapping[str, str] | None = None,
        poll: Callable[[], None] = lambda: None,
    ) -> Path:
        """Trains into `work_path(name)`, and keeps the metrics."""
        run = self.work_path(name)
        try:
            self.run_vlft(name, ["train", config], [*settings, f"train.output_dir={run}"], variables, poll)
        finally:
            with suppress(FileNotFoundError):
                self.result_path(f"{name}.jsonl").write_bytes((run / "metrics.jsonl").read_bytes())
        return run


def say(text: str) -> None:
    """Prints, and ignores a closed terminal or pipe, so that the archive is still written."""
    with suppress(OSError):
        print(text, flush=True)


def set_options(settings: Iterable[str]) -> list[str]:
    return [word for setting in settings for word in ("--set", setting)]


def read_json_lines(path: Path) -> list[Json]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def events(run: Path, kind: str) -> list[Json]:
    return [event for event in read_json_lines(run / "metrics.jsonl") if event["event"] == kind]


def gibibytes(count: float) -> str:
    return f"{count / 2**30:.1f} GiB"
