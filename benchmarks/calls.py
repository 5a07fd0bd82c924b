"""CPU per call of a Python function, compared with the baselines in `peers`."""

import argparse
import asyncio
import gc
import resource
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pydantic
import tenacity
lazy from matplotlib.figure import Figure

from benchmarks import peers
from benchmarks.measure import format_duration, format_verdict, measure_time_per_call, print_table
from fsm_tooluse import Retry, Runtime

SMALL_ARGUMENTS = {"city": "Paris", "days": 3}
# Above zero, so that every stack makes the system call that sleeps.
BACKOFF_SECONDS = 1e-6


def get_forecast(city: str, days: int = 1):
    return {"city": city, "days": days, "temperature": 21.5}


def count_rows(rows: list[dict[str, float]]):
    return len(rows)


def fetch_rows(rows: int, _table=[{"id": n, "name": f"row {n:>80}"} for n in range(100_000)]):  # noqa: B006
    return _table


ISSUE = {
    "title": "The keyboard shortcut is ignored",
    "author": {"email": "dev@example.com", "url": "https://example.com/users/7"},
    "labels": [{"key": "bug", "color": "red"}],
    "body": "Pressing it twice passes the focus to the next field, and nothing is saved.",
}
PAGE = {"items": [{"id": n, **ISSUE} for n in range(20)], "next_page_token": "c2Vjb25k"}


def list_issues(city: str, days: int = 1):
    """Return a page with words such as "key" and "token", which exercise secret detection."""
    return PAGE


LONG_PAGE = {"items": PAGE["items"] * 8}


def list_many_issues(city: str, days: int = 1):
    return LONG_PAGE


def raise_lookup_error(city: str, days: int = 1):
    raise LookupError(city)


def create_flaky_function():
    attempts = count()

    def fail_every_other_attempt(city: str, days: int = 1):
        if next(attempts) % 2 == 0:
            raise ConnectionResetError

    return fail_every_other_attempt


def create_stacks(function_factory, directory, effect="read", **policy):
    """Wrap a new function in each stack. If `directory` is set, each stack logs its calls there."""
    logger = directory and peers.create_logger(directory / "peers.log")
    runtime = Runtime(directory and directory / "calls.jsonl", **policy)
    return {
        "ours": runtime.tool(effect=effect)(function_factory()),
        "usual": peers.wrap_with_tenacity(function_factory(), logger, base_delay=BACKOFF_SECONDS),
        "fastest": peers.wrap_with_pyresilience(
            function_factory(), logger, base_delay=BACKOFF_SECONDS
        ),
    }


def compare_stacks(functions, arguments, number, repeat=lambda call: call):
    def bind_arguments(function):
        def call():
            try:  # noqa: SIM105 - `suppress` would cost as much as the fastest candidate
                function(**arguments)
            except LookupError:
                pass

        return repeat(call)

    candidates = {name: bind_arguments(function) for name, function in functions.items()}
    return measure_time_per_call(candidates, number=number, rounds=15 if number > 1 else 5)


def repeat_in_64_threads(call):
    def run_threads():
        with ThreadPoolExecutor(64) as pool:
            for _ in range(64):
                pool.submit(lambda: [call() for _ in range(100)])

    return run_threads


def create_runtime_call_stacks():
    runtime = Runtime()
    runtime.tool(effect="read")(get_forecast)
    return {
        **create_stacks(lambda: get_forecast, None),
        "ours": lambda **arguments: runtime.call("get_forecast", arguments).result,
    }


def measure_concurrent_async_calls():
    async def sleep_briefly(city: str, days: int = 1):
        await asyncio.sleep(0.05)

    # pybreaker has no asyncio support, so this baseline has no circuit breaker.
    usual = tenacity.retry(stop=tenacity.stop_after_attempt(5))(
        pydantic.validate_call(sleep_briefly)
    )
    functions = {"ours": Runtime().tool(effect="read")(sleep_briefly), "usual": usual}
    functions["fastest"] = peers.wrap_with_pyresilience(sleep_briefly)

    async def run_concurrently(function):
        await asyncio.gather(*(function(**SMALL_ARGUMENTS) for _ in range(10_000)))

    candidates = {
        name: lambda f=f: asyncio.run(run_concurrently(f)) for name, f in functions.items()
    }
    return {
        name: cpu_times / 10_000
        for name, cpu_times in measure_time_per_call(candidates, number=1, rounds=3).items()
    }


def format_row(label, cpu_times, target):
    ratio = cpu_times["ours"] / cpu_times["usual"]
    return [
        label,
        *map(format_duration, cpu_times.values()),
        f"{ratio:.2f}",
        f"≤ {target}: {format_verdict(ratio <= target)}" if target else "none",
    ]


def measure_peak_memory():
    runtime = Runtime(retry=None)
    runtime.tool(effect="read", upstream=lambda call: call.id)(create_flaky_function())
    peaks = []
    for _ in range(10):
        for _ in range(100_000):
            runtime.call("fail_every_other_attempt", SMALL_ARGUMENTS)
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    return f"{peaks[0]:.0f} MiB after 100,000 calls, {peaks[-1]:.0f} MiB after a million"


def measure_registration():
    start_time = time.process_time()
    runtime = Runtime()
    for number in range(5000):
        runtime.tool(name=f"tool_{number}", effect="read")(get_forecast)
    return f"{format_duration(time.process_time() - start_time)} for 5,000 functions"


def run_workloads(directory):
    """Yield the label, the CPU time per call and the target ratio of each workload."""
    large_arguments = {"rows": [{"x": n / 7, "y": n / 3} for n in range(22_000)]}

    def measure_function(
        function, directory=None, arguments=SMALL_ARGUMENTS, number=1000, effect="read"
    ):
        return compare_stacks(create_stacks(lambda: function, directory, effect), arguments, number)

    yield "A small function", measure_function(get_forecast), 0.5
    yield (
        "The same through `runtime.call`",
        compare_stacks(create_runtime_call_stacks(), SMALL_ARGUMENTS, 1000),
        0.5,
    )
    yield "The same, journaled", measure_function(get_forecast, directory), 0.5
    yield (
        "A write, journaled and synced",
        measure_function(get_forecast, directory, number=100, effect="write"),
        None,
    )
    threaded_times = compare_stacks(
        create_stacks(lambda: get_forecast, None), SMALL_ARGUMENTS, 1, repeat_in_64_threads
    )
    yield (
        "64 threads on one tool",
        {name: cpu_times / 6400 for name, cpu_times in threaded_times.items()},
        0.5,
    )
    yield "Async, 10,000 in flight", measure_concurrent_async_calls(), 0.5
    retry = Retry(base=BACKOFF_SECONDS, budget=None)
    flaky_stacks = create_stacks(create_flaky_function, None, retry=retry)
    yield "Retried once", compare_stacks(flaky_stacks, SMALL_ARGUMENTS, 300), 0.7
    yield "Failing", measure_function(raise_lookup_error, number=300), 0.7
    yield "Failing, journaled", measure_function(raise_lookup_error, directory, number=300), 0.7
    row_arguments = {"rows": large_arguments["rows"][:1000]}
    yield "1,000 rows of arguments", measure_function(count_rows, None, row_arguments, 30), 1
    yield "A 5 kB result, journaled", measure_function(list_issues, directory, number=300), 1
    yield "A 40 kB result, journaled", measure_function(list_many_issues, directory, number=100), 1
    yield (
        "1 MB of arguments, journaled",
        measure_function(count_rows, directory, large_arguments, 3),
        1,
    )
    yield "A 10 MB result, journaled", measure_function(fetch_rows, directory, {"rows": 1}, 2), 1


def draw_chart(results, path):
    figure = Figure(figsize=(9, 6), layout="constrained")
    axes = figure.subplots()
    for offset, name, color in (-0.2, "ours", "#1f5fa8"), (0.2, "fastest", "#b4b4b4"):
        ratios = [cpu_times[name] / cpu_times["usual"] for _, cpu_times, _ in results]
        positions = [index + offset for index in range(len(results))]
        label = "fsm_tooluse" if name == "ours" else "pydantic + pyresilience"
        bars = axes.barh(positions, ratios, 0.38, color=color, label=label)
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=9, bbox={"color": "white", "pad": 0})
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set_yticks(range(len(results)), [label.replace("`", "") for label, _, _ in results])
    axes.set_xlabel("CPU per call, as a share of pydantic + tenacity + pybreaker (less is better)")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=100)


def main(chart_path=None):
    scale_rows = [
        ["Peak memory; 50% failures, a new upstream per call", measure_peak_memory()],
        ["Registration", measure_registration()],
    ]
    gc.collect()
    with tempfile.TemporaryDirectory() as directory:
        results = list(run_workloads(Path(directory)))
    header = ["CPU per call", "Ours", "Usual", "Fastest", "Ours / usual", "Target"]
    print_table("Functions", header, [format_row(*result) for result in results])
    print_table("Scale", ["What", "Measured"], scale_rows)
    if chart_path:
        draw_chart(results, chart_path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", help="write a chart of the results to this PNG file")
    main(parser.parse_args().chart)
