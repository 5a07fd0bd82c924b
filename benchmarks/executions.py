"""Durable writes beside DBOS: their cost, and their duplicates when processes are killed."""

import argparse
import asyncio
import itertools
import logging
import multiprocessing
import os
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from dbos import DBOS, SetWorkflowID

from benchmarks.measure import format_duration, format_verdict, measure_time_per_call, print_table
from fsm_tooluse import Runtime
from tests.stores.postgres_server import PostgresServer

PROCESS_COUNT = 8
KILL_COUNT = 40
BATCH_SIZE = 48
THREAD_COUNT = 16
# About 10 kB of JSON.
ROWS = [{"id": index, "name": f"item {index}", "price": index / 4} for index in range(220)]
COST_TARGETS = {"SQLite": 0.1, "PostgreSQL": 0.25}


def create_our_writer(store, effect, _worker_index=0):
    runtime = Runtime(store=store)
    runtime.tool(effect="write", name="write")(effect)
    return lambda key: runtime.call("write", {"key": key}, idempotency_key=key)


def configure_dbos(store, worker_index=0):
    url = store if "://" in store else f"sqlite:///{store}.dbos"
    config = {"name": "benchmark", "system_database_url": url, "log_level": "CRITICAL"}
    DBOS(config=config | {"executor_id": f"worker-{worker_index}", "application_version": "1"})


def create_dbos_writer(store, effect, worker_index=0):
    """One workflow of one step. A restarted worker recovers its predecessor's workflows."""
    configure_dbos(store, worker_index)
    run_step = DBOS.step(name="write")(effect)

    @DBOS.workflow()
    def run_workflow(key):
        return run_step(key)

    def write(key):
        with SetWorkflowID(key):
            return run_workflow(key)

    DBOS.launch()
    return write


def echo(value):
    return value


async def aecho(value):
    return value


def create_our_interfaces(store):
    """Return a function of (value, key) for each way of making a write."""
    runtime = Runtime(store=store)
    write = runtime.tool(effect="write")(echo)
    awrite = runtime.tool(effect="write")(aecho)

    def apply_key(function, key):
        return function.with_options(idempotency_key=key) if key else function

    return {
        "call": lambda value, key: runtime.call(
            "echo", {"value": value}, idempotency_key=key
        ).unwrap(),
        "decorator": lambda value, key: apply_key(write, key)(value),
        "async": lambda value, key: apply_key(awrite, key)(value),
    }


def create_dbos_interfaces(store):
    configure_dbos(store)
    run_step = DBOS.step()(echo)
    arun_step = DBOS.step()(aecho)

    @DBOS.workflow()
    def run_workflow(value):
        return run_step(value)

    @DBOS.workflow()
    async def arun_workflow(value):
        return await arun_step(value)

    def write(value, key):
        with SetWorkflowID(key) if key else nullcontext():
            return run_workflow(value)

    async def awrite(value, key):
        with SetWorkflowID(key) if key else nullcontext():
            return await arun_workflow(value)

    DBOS.launch()
    return {"call": write, "decorator": write, "async": awrite}


def measure_cost(store, results):
    """Put {clock name: {(work, library): seconds per batch}} in `results`."""
    counter = itertools.count()
    loop = asyncio.new_event_loop()
    executor = ThreadPoolExecutor(THREAD_COUNT)

    async def await_each(awaitables):
        return [await awaitable for awaitable in awaitables]

    def map_async(write, keys):
        return loop.run_until_complete(await_each(map(write, keys)))

    def run_batch(write, map_keys, value, is_keyed):
        keys = [f"cost-{next(counter)}" if is_keyed else None for _ in range(BATCH_SIZE)]
        assert len(list(map_keys(partial(write, value), keys))) == BATCH_SIZE

    libraries = {"ours": create_our_interfaces(store), "DBOS": create_dbos_interfaces(store)}
    workloads = {
        "runtime.call": ("call", map, "A-7"),
        "decorator": ("decorator", map, "A-7"),
        "async": ("async", map_async, "A-7"),
        "10 kB in and out": ("call", map, ROWS),
        f"{THREAD_COUNT} threads": ("call", executor.map, "A-7"),
    }
    candidates = {
        (name + ", keyed" * is_keyed, library): partial(
            run_batch, interfaces[interface], map_keys, value, is_keyed
        )
        for name, (interface, map_keys, value) in workloads.items()
        for is_keyed in (False, True)
        for library, interfaces in libraries.items()
    }
    clocks = {"CPU": time.process_time, "wall": time.perf_counter}
    results.put(
        {
            name: measure_time_per_call(candidates, number=1, rounds=5, clock=clock)
            for name, clock in clocks.items()
        }
    )
    DBOS.destroy()
    executor.shutdown()
    loop.close()


def run_worker(create_writer, store, effects_path, position, key_count, worker_index):
    descriptor = os.open(effects_path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def effect(key: str):
        os.write(descriptor, f"{key}\n".encode())
        time.sleep(0.005)  # The upstream's reply is on its way.

    write = create_writer(store, effect, worker_index)
    # The counter has no lock, which a killed process could keep. Two workers race for each key.
    while (index := position.value) < 2 * key_count:
        position.value = index + 1
        write(f"order-{index // 2}")
    DBOS.destroy(workflow_completion_timeout_sec=10)


def run_with_kills(create_writer, store, effects_path, key_count):
    """Return how many times each key's write executed."""
    context = multiprocessing.get_context("fork")
    position = context.RawValue("q", 0)
    generator = random.Random(0)

    def start_worker(index):
        arguments = create_writer, store, effects_path, position, key_count, index
        process = context.Process(target=run_worker, args=arguments)
        process.start()
        return process

    workers = [start_worker(index) for index in range(PROCESS_COUNT)]
    for threshold in sorted(generator.sample(range(2 * key_count), KILL_COUNT)):
        while position.value < threshold and any(worker.is_alive() for worker in workers):
            time.sleep(0.005)
        index = generator.randrange(PROCESS_COUNT)
        workers[index].kill()
        workers[index].join()
        workers[index] = start_worker(index)
    for worker in workers:
        worker.join()
    return Counter(effects_path.read_text().split())


def report_cost(stores):
    context = multiprocessing.get_context("fork")
    rows = []
    for store_name, store in stores.items():
        results = context.Queue()
        process = context.Process(target=measure_cost, args=(store, results))
        process.start()
        times_by_clock = results.get()
        process.join()
        for work in dict.fromkeys(work for work, _ in times_by_clock["CPU"]):
            row = [f"{store_name}, {work}"]
            ratios = []
            for times in times_by_clock.values():
                ours, theirs = (times[work, library] / BATCH_SIZE for library in ("ours", "DBOS"))
                ratios.append(ours / theirs)
                row += format_duration(ours), format_duration(theirs), f"{ours / theirs:.2f}"
            rows.append([*row, format_verdict(max(ratios) <= COST_TARGETS[store_name])])
    header = ["Work", "CPU", "DBOS", "Ratio", "Wall", "DBOS", "Ratio", "Target"]
    print_table("A durable write", header, rows)


def report_kills(stores, directory, key_count):
    writers = {"fsm_tooluse": create_our_writer, "DBOS": create_dbos_writer}
    rows = []
    for (store_name, store), (name, create_writer) in itertools.product(
        stores.items(), writers.items()
    ):
        counts = run_with_kills(create_writer, store, directory / f"{store_name}-{name}", key_count)
        statuses = ""
        if create_writer is create_our_writer:
            executions = Runtime(store=store).list_executions()
            statuses = Counter(each.status for each in executions)
            statuses = ", ".join(f"{count:,} {status}" for status, count in statuses.most_common())
        duplicate_count = sum(count > 1 for count in counts.values())
        rows.append([f"{name}, {store_name}", f"{len(counts):,}", duplicate_count, statuses])
    title = f"{key_count:,} keyed writes, {PROCESS_COUNT} processes, {KILL_COUNT} kills"
    print_table(title, ["", "Executed", "Executed twice", "Listed statuses"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["cost", "kills"])
    parser.add_argument("--keys", type=int, default=5000)
    options = parser.parse_args()
    logging.getLogger("fsm_tooluse").disabled = True
    for part in [options.only] if options.only else ["cost", "kills"]:
        with tempfile.TemporaryDirectory() as directory, PostgresServer() as server:
            stores = {"SQLite": f"{directory}/state.db", "PostgreSQL": server.url}
            if part == "cost":
                report_cost(stores)
            else:
                report_kills(stores, Path(directory), options.keys)


if __name__ == "__main__":
    main()
