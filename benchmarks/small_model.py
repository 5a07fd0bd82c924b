"""A small model's rate of valid calls, by protocol, with and without repair and feedback.

    hf download HuggingFaceTB/SmolLM2-360M-Instruct --local-dir smollm2
    python convert_hf_to_gguf.py smollm2 --outtype q8_0 --outfile smollm2.gguf
    llama-server -m smollm2.gguf --host 127.0.0.1 --port 8080 -t 1 -np 1 -c 4096 --jinja &
    python -m benchmarks.small_model --base-url http://127.0.0.1:8080/v1

It requires an OpenAI-compatible server and the BFCL questions (FSM_TOOLUSE_CORPUS). The converter
is in llama.cpp's source. Replies are greedy and cached, so the four conditions share a first reply.
"""

import argparse
import json
import logging
import os
import sys
from collections import Counter
from pathlib import Path

import openai

from benchmarks.measure import print_table
from fsm_tooluse import Retry, Runtime, ToolError, ToolState, current_call, function_tool
from fsm_tooluse.llm import Agent, OpenAIChat
from tests.llm.public_tools import load_bfcl_cases

# Condition name -> (whether a repaired call may run, maximum number of model replies).
CONDITIONS = {
    "neither": (False, 1),
    "repair": (True, 1),
    "feedback": (False, 3),
    "both": (True, 3),
}
MAX_TOKENS = 96


_response_cache = {}


class CachingClient(openai.OpenAI):
    """Sends each distinct request once. The cache is global, as `with_options` copies a client."""

    def post(self, path, *, body, options, **keywords):
        key = json.dumps([path, body, options.get("extra_json")], default=repr)
        if key not in _response_cache:
            _response_cache[key] = super().post(path, body=body, options=options, **keywords)
        return _response_cache[key]


def create_runtime(tools, allow_repair):
    def check_call(**_):
        if current_call().repairs and not allow_repair:
            message = "the call is not written as strict JSON in the form asked for"
            raise ToolError(message, code="invalid_arguments", maybe_executed=False)

    runtime = Runtime(retry=None)
    for tool in tools.values():
        options = {"name": tool.name, "description": tool.description, "effect": "read"}
        runtime.add(function_tool(check_call, parameters=tool.schema, **options))
    return runtime


def find_first_valid_call(agent, question, max_replies):
    """Request one reply at a time, to skip generating the final answer after a valid call."""
    messages = [{"role": "user", "content": question}]
    for _ in range(max_replies):
        run = agent.run(messages=messages)
        if run.error:
            raise run.error
        valid_calls = [call for call in run.calls if call.state is ToolState.SUCCESS]
        if valid_calls or not run.calls:
            return next(iter(valid_calls), None), run
        messages = run.messages
    return None, run


def is_correct(call, ground_truth):
    """BFCL lists the accepted values of each argument. An empty string marks it as optional."""
    allowed = ground_truth.get(call.tool_name)
    if allowed is None or not call.arguments.keys() <= allowed.keys():
        return False
    return all(
        matches_any(call.arguments.get(name, ""), values) for name, values in allowed.items()
    )


def matches_any(value, choices):
    return any(
        value == choice or str(value).casefold() == str(choice).casefold() for choice in choices
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--base-url", help="URL of the OpenAI-compatible server")
    parser.add_argument("--model", default="SmolLM2-360M-Instruct")
    parser.add_argument("--questions", type=int, default=50)
    parser.add_argument("--offset", type=int, default=5, help="index of the first question")
    parser.add_argument(
        "--protocols",
        nargs="+",
        choices=["prompt", "schema", "native"],
        default=["prompt", "schema"],
        help="add native for a model whose chat template has tools",
    )
    parser.add_argument("--verbose", action="store_true", help="show each conversation")
    options = parser.parse_known_args()[0]
    corpus = os.environ.get("FSM_TOOLUSE_CORPUS")
    if not options.base_url or not corpus:
        print("small_model: skipped; it requires --base-url and FSM_TOOLUSE_CORPUS")
        return

    logging.getLogger("fsm_tooluse").setLevel(logging.CRITICAL)
    cases = list(load_bfcl_cases(Path(corpus), "simple_python"))
    cases = cases[options.offset :: len(cases) // options.questions][: options.questions]
    client = CachingClient(base_url=options.base_url, api_key="none")
    model = OpenAIChat(client, options.model, temperature=0, max_tokens=MAX_TOKENS, retry=Retry(10))
    counts = Counter()
    for protocol in options.protocols:
        for case_id, question, tools, [ground_truth] in cases:
            outcomes = {}
            for condition, (allow_repair, max_replies) in CONDITIONS.items():
                agent = Agent(
                    create_runtime(tools, allow_repair), model, protocol=protocol, max_rounds=1
                )
                call, run = find_first_valid_call(agent, question, max_replies)
                outcomes[condition] = call and (
                    "correct" if is_correct(call, ground_truth) else "valid"
                )
                counts[protocol, condition, "valid"] += call is not None
                counts[protocol, condition, "correct"] += outcomes[condition] == "correct"
            counts[protocol, "no call"] += run.rounds == 1 and len(run.messages) == 2
            print(protocol, case_id, outcomes, file=sys.stderr, flush=True)
            if options.verbose:
                print(*run.messages, sep="\n", file=sys.stderr, flush=True)

    rows = [
        [
            protocol,
            *(
                f"{counts[protocol, c, 'valid']} ({counts[protocol, c, 'correct']})"
                for c in CONDITIONS
            ),
            counts[protocol, "no call"],
        ]
        for protocol in options.protocols
    ]
    title = f"{options.model}: valid calls (and correct ones) for {len(cases)} BFCL questions"
    print_table(title, ["Protocol", *CONDITIONS, "answered with no call"], rows)


if __name__ == "__main__":
    main()
