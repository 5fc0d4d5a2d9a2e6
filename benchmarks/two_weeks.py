"""Plays 14 nights of the flights table, written and compacted by Spark, through `serve`.

    python -m benchmarks.two_weeks flights.parquet FOLDER

The table is nycflights13's. Spark needs Java. FOLDER must be new; it keeps the tables, the outputs
and, in `messages.txt`, all that a user was told. The exit code is 1 if any promise was broken.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any

import httpx
import polars as pl
import pyarrow.parquet as pq
from deltalake import DeltaTable
from pyspark.sql import DataFrame, SparkSession

CHECKS = {
    "maintained": {"replaced": "drop", "deleted": "drop"},
    "flat": {"replaced": "drop", "deleted": "drop"},
    "expiring": {"replaced": "drop"},
    "landing": {"replaced": "keep"},
}
NEW_COLUMN, CORRECTION, OUTAGE, RELEASE, RENAME, ERASURE = 3, 4, 6, 10, 11, 12
WEEKLY = 7, 14
LATE_BY, COMPACTED_AFTER, RETENTION = 2, 3, 6
OLD_NAME, NEW_NAME, AIRCRAFT = "arr_delay", "arrival_delay", "N730MQ"
FINAL = "COMPLETED", "FAILED", "CRASHED", "CANCELLED"
COMMAND = sys.executable, "-m", "impute_dask"
DAY, ARRIVES, ERASED = pl.col("day"), pl.col("arrives"), pl.col("tailnum").eq_missing(AIRCRAFT)
BLANKED = (DAY == OUTAGE) & (ARRIVES == OUTAGE)


def partition(day: int) -> str:
    return f"date={date(2013, 1, day)}"


@dataclass
class Table:
    """One job: its input, as Spark writes it, and the rows that its output must have."""

    name: str
    folder: Path
    spark: SparkSession
    flights: pl.DataFrame
    rows: pl.DataFrame = field(default_factory=pl.DataFrame)
    history: list[dict[str, Any]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.input, self.output = self.folder / "in" / self.name, self.folder / "out" / self.name
        self.is_partitioned = self.name in ("maintained", "expiring")
        self.is_repaired = self.name in ("maintained", "flat")
        self.input.mkdir(parents=True)
        job = {"input": str(self.input), "output": str(self.output), "incremental": True}
        job |= {"recipe": f"{self.name}-recipe.yaml", "delta": self.name != "flat", "retries": 0}
        job |= {"engine": {"workers": 1, "dashboard": False}}
        (self.folder / f"{self.name}.yaml").write_text(json.dumps(job))
        self.write_recipe(1)

    def write_recipe(self, night: int) -> None:
        recipe: dict[str, Any] = {"checks": CHECKS[self.name]}
        recipe |= {"key": ["id"]} if self.name in ("maintained", "landing") else {}
        recipe |= {"columns": {OLD_NAME: {"aliases": [NEW_NAME]}}} if night >= RENAME else {}
        (self.folder / f"{self.name}-recipe.yaml").write_text(json.dumps(recipe))

    def truth(self, night: int) -> pl.DataFrame:
        """Every row delivered so far, as it now reads. A landing folder takes no corrections."""
        rows = self.flights.filter(ARRIVES.le(night), ~ERASED | (night < ERASURE))
        is_out = BLANKED & (night < RELEASE or not self.is_repaired)
        is_corrected = (DAY == 1) & (night >= CORRECTION and self.name != "landing")
        return rows.with_columns(
            pl.when(~is_out).then("air_time"),
            pl.col("distance") + is_corrected.cast(pl.Int64),
            pl.when(ARRIVES >= NEW_COLUMN).then("speed"),
        ).drop(["speed"] if night < NEW_COLUMN else [])

    def expected(self, night: int) -> pl.DataFrame:
        if not OUTAGE <= night < RELEASE:
            return self.truth(night)
        if self.name == "flat":  # each overwrite mixes the outage with all other rows
            return self.truth(OUTAGE - 1)
        return self.truth(night).filter(~BLANKED if self.is_partitioned else ARRIVES != OUTAGE)

    def write(self, rows: DataFrame, mode: str, files: int, overwrite: str = "static") -> None:
        writer = rows.repartition(files).write.option("partitionOverwriteMode", overwrite)
        writer.partitionBy(["date"] * self.is_partitioned).parquet(str(self.input), mode)

    def load(self, rows: pl.DataFrame, night: int) -> DataFrame:
        rows = rows.drop("arrives").rename({OLD_NAME: NEW_NAME} if night >= RENAME else {})
        return self.spark.createDataFrame(rows.to_arrow(compat_level=pl.CompatLevel.oldest()))

    def reread(self, condition: str) -> DataFrame:
        """The input's rows, detached from the files that are about to be overwritten."""
        rows = self.spark.read.parquet(str(self.input), mergeSchema=True).where(condition)
        if {OLD_NAME, NEW_NAME} <= set(rows.columns):
            others = [name for name in rows.columns if name not in (OLD_NAME, NEW_NAME)]
            rows = rows.selectExpr(*others, f"coalesce({NEW_NAME}, {OLD_NAME}) AS {NEW_NAME}")
        return rows.localCheckpoint()

    def deliver(self, night: int) -> None:
        """What the upstream jobs do to the input before the night's run."""
        self.write_recipe(night)
        truth = self.truth(night)
        if self.name == "flat":
            return self.write(self.load(truth, night), "overwrite", 3)
        self.write(self.load(truth.filter(ARRIVES.eq(night)), night), "append", 3)
        if not self.is_partitioned:
            return None
        if night == CORRECTION or (night == RELEASE and self.is_repaired):
            again = truth.filter(DAY.eq(1 if night == CORRECTION else OUTAGE))
            self.write(self.load(again, night), "overwrite", 2, "dynamic")
        if night > COMPACTED_AFTER:
            self.write(self.reread(f"day = {night - COMPACTED_AFTER}"), "overwrite", 1, "dynamic")
        if self.name == "expiring" and night > RETENTION:
            shutil.rmtree(self.input / partition(night - RETENTION))
        if night == ERASURE:
            self.write(self.reread(f"NOT tailnum <=> '{AIRCRAFT}'"), "overwrite", 1, "dynamic")
        if night in WEEKLY:
            self.write(self.reread("true"), "overwrite", 2)
        return None

    def command(self, name: str, *options: str) -> subprocess.CompletedProcess[str]:
        words = [*COMMAND, name, str(self.output), *options]
        return subprocess.run(words, text=True, capture_output=True)

    def read(self, folder: str) -> pl.DataFrame:
        return pl.DataFrame(self.spark.read.parquet(str(self.output / folder)).toArrow())

    def check_rows(self, expected: pl.DataFrame) -> Iterator[str]:
        self.rows = rows = self.read("data").sort("id")
        if rows["id"].to_list() != expected["id"].to_list():
            found, wanted = set(rows["id"]), set(expected["id"])
            lost, surplus = len(wanted - found), len(found - wanted)
            yield f"{lost} rows lost, {surplus} surplus, {len(rows) - len(found)} doubled"
        elif set(rows.columns) != set(expected.columns) - {"arrives"}:
            yield f"the columns are {rows.columns}"
        else:
            for own in rows:  # comparing with a missing cell gives null, which `any` skips
                if own.dtype != expected[own.name].dtype or (own != expected[own.name]).any():
                    yield f"observed values of {own.name} changed"
                elif (own.is_null() & expected[own.name].is_not_null()).any():
                    yield f"observed values of {own.name} are gone"
        files = list((self.output / "data").rglob("*.parquet"))
        if len({tuple((f.name, f.type) for f in pq.read_schema(file)) for file in files}) != 1:
            yield "data/ has several schemas"
        if self.name != "flat":
            stored = DeltaTable(self.output / "delta").to_pyarrow_table(engine="datafusion")
            delta = pl.DataFrame(stored).sort("id")
            if delta.width != rows.width or not delta.select(rows.columns).equals(rows):
                yield "delta/ differs from data/"
        if (verified := self.command("verify", "--workers", "1")).returncode:
            yield f"verify fails: {verified.stdout}{verified.stderr}"

    def check_records(self, is_held: bool) -> Iterator[str]:
        held = list(json.loads((self.output / "manifest.json").read_text())["held"])
        others = set(held) - {partition(OUTAGE)}  # in a flat table, files are held
        if bool(held) != is_held or (self.is_partitioned and others):
            yield f"the holds are {held}"
        before = self.history
        self.history = json.loads(self.command("history", "--json").stdout)["runs"]
        if self.history[: len(before)] != before or len(self.history) == len(before):
            yield "the history did not grow, or its past changed"
        if not set(held) <= {name for record in self.history for name in record["held"]}:
            yield "the history lacks the hold"
        runs = self.read("runs")
        for record in self.history:
            own = runs.filter(run=record["run"])
            sums = own.filter(column="id")["rows"].sum(), own["missing"].sum(), own["filled"].sum()
            if sums != (record["rows"], record["missing"], record["filled"]):
                yield f"runs/ and the history differ on {record['run']}"

    def forget(self) -> Iterator[str]:
        done = self.command("forget", "--where", f"tailnum={AIRCRAFT}", "--workers", "1")
        tell(self.folder, f"forget {self.name}", done.stdout + done.stderr)
        if done.returncode:
            yield f"forget fails: {done.stderr}"
        for file in (path for path in self.output.rglob("*") if path.is_file()):
            is_table = file.suffix == ".parquet"
            if AIRCRAFT in str(pq.read_table(file).to_pylist() if is_table else file.read_bytes()):
                yield f"{file.relative_to(self.output)} still names the erased aircraft"


def tell(folder: Path, title: str, text: str) -> None:
    with (folder / "messages.txt").open("a") as file:
        print(f"## {title}\n{text}\n", file=file)


@dataclass
class Server:
    api: httpx.Client
    folder: Path

    def ask(self, path: str, **body: Any) -> Any:
        method = "POST" if body else "GET"
        while (answer := self.api.request(method, path, json=body or None)).status_code == 503:
            time.sleep(0.2)  # SQLite is locked
        return answer.raise_for_status().json()

    def submit(self, deployment: str, **parameters: Any) -> str:
        own = self.ask(f"/deployments/name/{deployment}")["id"]
        return str(self.ask(f"/deployments/{own}/create_flow_run", parameters=parameters)["id"])

    def outcome(self, run: str, title: str) -> tuple[str, str]:
        """Waits for the run. Gives its state, and what its `holds` artifact advises."""
        deadline = time.monotonic() + 600
        while (state := self.ask(f"/flow_runs/{run}")["state"])["type"] not in FINAL:
            if time.monotonic() > deadline:
                raise TimeoutError(f"{title} is still {state['name']}")
            time.sleep(0.5)
        found = self.ask("/artifacts/filter", artifacts={"flow_run_id": {"any_": [run]}})
        shown = {a["key"].rpartition("-")[2]: a["data"] for a in found}
        tables = [f"{key}: {shown[key]}" for key in ("holds", "checks", "fills") if key in shown]
        tell(self.folder, title, "\n".join([f"{state['name']}: {state['message']}", *tables]))
        return state["type"], shown.get("holds", "")


@contextmanager
def serving(folder: Path) -> Iterator[Server]:
    """A `serve` with a Prefect server of its own, whatever the user has configured."""
    own = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
    own |= {"PREFECT_HOME": str(folder / "prefect"), "PREFECT_RUNNER_POLL_FREQUENCY": "1"}
    words = [*COMMAND, "serve", *(str(folder / f"{name}.yaml") for name in CHECKS), "--port", "0"]
    log = folder / "serve.log"
    with log.open("w") as sink, subprocess.Popen(words, env=own, stdout=sink, stderr=sink) as serve:
        try:
            while "Ctrl-C" not in log.read_text():
                if serve.poll() is not None:
                    raise SystemExit(log.read_text())
                time.sleep(0.5)
            url = re.findall(r"Prefect UI: (\S+)", log.read_text())[0]
            user, password = (folder / "prefect/impute-dask-password").read_text().split(":")
            auth = user, password.strip()
            with httpx.Client(base_url=f"{url}/api", auth=auth, timeout=60) as api:
                yield Server(api, folder)
        finally:
            serve.terminate()
    if serve.returncode or "Traceback" in log.read_text():
        raise SystemExit(f"serve ended with {serve.returncode}, or logged a traceback: see {log}")


def finish(night: int, table: Table, server: Server, run: str) -> Iterator[str]:
    """Waits for the night's run, does the operator's part, and yields each violation."""
    is_held = OUTAGE <= night < RELEASE
    state, advice = server.outcome(run, f"night {night}, {table.name}")
    # A held file that is rewritten is checked again, and fails again.
    is_rewritten = table.is_partitioned and night in (*WEEKLY, OUTAGE + COMPACTED_AFTER)
    fails = is_held and (night == OUTAGE or is_rewritten or table.name == "flat")
    if state != ("FAILED" if fails else "COMPLETED"):
        yield f"the nightly run is {state}"
    further: dict[str, dict[str, Any]] = {}
    if night == RELEASE and not table.is_repaired:
        further["nightly"] = {"accept": re.findall(r"nightly flow \(accept: '(.+?)'\)", advice)}
    if night in WEEKLY:
        recent = {"fit_from": partition(night - 4)} if table.is_partitioned else {}
        further["reprocess"] = {"refit": True, **recent}
    for flow, parameters in further.items():
        run = server.submit(f"{flow}/{table.name}", **parameters)
        state, advice = server.outcome(run, f"night {night}, {table.name}, {flow} {parameters}")
        if state != "COMPLETED":
            yield f"{flow} with {parameters} is {state}"
    if bool(advice) != is_held:
        yield f"the holds artifact is {'there' if advice else 'missing'}"
    if table.name == "landing":
        shutil.rmtree(table.input)
        table.input.mkdir()
    if night == ERASURE:
        yield from table.forget()
    yield from table.check_rows(table.expected(night))
    yield from table.check_records(is_held)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("flights", type=Path)
    parser.add_argument("folder", type=Path)
    given = parser.parse_args()
    folder, violations = given.folder.resolve(), 0
    folder.mkdir(parents=True)
    flights = pl.read_parquet(given.flights).filter(month=1).with_row_index("id")
    flights = flights.with_columns(
        pl.col("id").cast(pl.Int64),
        date=pl.date("year", "month", "day"),
        speed=(pl.col("distance") / pl.col("air_time") * 60).round(1),
        arrives=DAY + LATE_BY * (pl.col("id") % 40 == 0),
    )
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    builder = SparkSession.builder.master("local[1]").config("spark.driver.host", "127.0.0.1")
    builder.config(map={"spark.ui.enabled": False, "spark.ui.showConsoleProgress": False})
    with builder.config("spark.sql.session.timeZone", "UTC").getOrCreate() as spark:
        spark.sparkContext.setLogLevel("ERROR")
        tables = [Table(name, folder, spark, flights) for name in CHECKS]
        with serving(folder) as server:
            for night in range(1, WEEKLY[-1] + 1):
                started, runs = time.monotonic(), []
                for table in tables:
                    table.deliver(night)
                    runs.append((table, server.submit(f"nightly/{table.name}")))
                found = [f"{t.name}: {v}" for t, run in runs for v in finish(night, t, server, run)]
                rows = ", ".join(f"{table.name} {len(table.rows):,}" for table in tables)
                said = f"night {night:2}: {rows} rows; {time.monotonic() - started:.0f} s"
                print(f"{said}; {'VIOLATED' if found else 'ok'}", *found, sep="\n  ", flush=True)
                violations += len(found)
    return 1 if violations else 0


if __name__ == "__main__":
    sys.exit(main())
