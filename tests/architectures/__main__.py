"""python -m tests.architectures [REGEX] [--rehearse] [--verbose]: print each offender and the counts. Exit 1 on any."""

import argparse
import contextlib
import gc
import multiprocessing
import os
import re
import resource
import sys
import tempfile
from collections import Counter

os.environ.update(TOKENIZERS_PARALLELISM="false", OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")

from tests.architectures.tiny import Architecture, architectures
from tests.architectures.trials import Result, Verdict, rehearsal, run_trials

_MAX_SECONDS = 60
_MAX_BYTES = 8 * 2**30


def quietly(architecture, only):
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere), contextlib.redirect_stderr(nowhere):
        try:
            return run_trials(architecture, only)
        except Exception as error:
            return [Result("any", Verdict.CRASHED, repr(error)[:160])]


def send_results(architecture, only, sender):
    resource.setrlimit(resource.RLIMIT_AS, (_MAX_BYTES, _MAX_BYTES))
    # Loggers hold the real stderr.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    sender.send(quietly(architecture, only))


def in_a_child(architecture, only):
    """A config that did not shrink can use up the memory or the time, and must not end the sweep."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=send_results, args=(architecture, only, sender))
    child.start()
    sender.close()
    results = [Result("any", Verdict.CRASHED, "out of time or memory")]
    with contextlib.suppress(EOFError):
        if receiver.poll(_MAX_SECONDS):
            results = receiver.recv()
    child.kill()
    child.join()
    return results


def sweep(chosen, only, *, verbose):
    # The children inherit what a first run imports.
    quietly(Architecture("causal", "llama", "LlamaForCausalLM"), only)
    gc.freeze()
    counts = Counter()
    for architecture in chosen:
        for result in in_a_child(architecture, only):
            counts[result.trial, result.verdict] += 1
            if verbose or result.verdict.is_failure or result.verdict is Verdict.DIFFERS:
                print(f"{result.verdict.value:12} {architecture!s:36} {result.trial:20} {result.detail}", flush=True)
    return counts


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.architectures")
    parser.add_argument("regex", nargs="?", default="", help="matched against names such as causal/llama")
    parser.add_argument("--verbose", action="store_true", help="print every result, and why a model was not built")
    parser.add_argument("--rehearse", action="store_true", help="compare each model with the plain way instead")
    options = parser.parse_args()
    chosen = [one for one in architectures() if re.search(options.regex, str(one))]
    if not chosen:
        parser.error(f"no architecture matches {options.regex}")
    start = os.getcwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        counts = sweep(chosen, rehearsal if options.rehearse else None, verbose=options.verbose)
        os.chdir(start)
    print(f"{len(chosen)} architectures")
    for trial in dict.fromkeys(trial for trial, _ in counts):
        found = [f"{counts[trial, verdict]} {verdict.value}" for verdict in Verdict if counts[trial, verdict]]
        print(f"  {trial}: {', '.join(found)}")
    return 1 if any(verdict.is_failure for _, verdict in counts) else 0


if __name__ == "__main__":
    sys.exit(main())
