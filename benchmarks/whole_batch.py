"""What it costs that a step is Keras's step on the whole global batch.

Times are on two Horovod replicas, and their baseline is the same command at another revision.
The contrastive loss's baselines are of this tree: a plain loss for its time, and one micro-batch
for its memory.
"""

import tempfile
from pathlib import Path

from benchmarks.cases import CASES
from benchmarks.revision import HEADER, AtRevision, checked_out, compare, parser_with_revision
from benchmarks.speed import Contender
from benchmarks.turns import warmed_up

MICRO_BATCH = 32
LARGE_BATCH = 4096

_DEFAULT_SETTINGS = ("mlp", "mlp_dropout", "transformer", "lstm", "cnn_bn")
_CASES = (*_DEFAULT_SETTINGS, "accumulation", "contrastive", "memory")


def _on_pairs(backend: str, loss: str, *bindings: str) -> Contender:
    given = f"SupervisedTask.loss = @{loss}", f"Trainer.micro_batch_size = {MICRO_BATCH}"
    return Contender(backend, bindings=(*given, *bindings))


def memory() -> None:
    """One process's peak, from its start to the end of its second step."""
    with tempfile.TemporaryDirectory() as folder:
        jobs = {}
        for size in (LARGE_BATCH, MICRO_BATCH):
            each = _on_pairs("single", "in_batch_negatives", f"Trainer.global_batch_size = {size}")
            jobs[str(size)] = [each.command("pairs", Path(folder, str(size)))], {}
        with warmed_up(jobs) as runners:
            large, small = (runner.peak_megabytes() for runner in runners.values())
    title = f"Peak memory of a contrastive batch of {LARGE_BATCH:,}, over one of {MICRO_BATCH}"
    print(f"| {title} | {large} MB | {small} MB | **{large / small:.2f}** |", flush=True)


def run(case: str, root: Path, rounds: int) -> None:
    plain = _on_pairs("horovod", "cosine_distance")
    if case == "memory":
        memory()
    elif case == "contrastive":
        contrastive = _on_pairs("horovod", "in_batch_negatives")
        compare("A contrastive loss, over that plain one", "pairs", contrastive, plain, rounds)
    elif case == "accumulation":
        compare("A plain loss under accumulation", "pairs", plain, AtRevision(plain, root), rounds)
    else:
        ours = Contender("horovod")
        compare(CASES[case].title, case, ours, AtRevision(ours, root), rounds)


def main() -> None:
    parser = parser_with_revision(__doc__)
    parser.add_argument("--cases", nargs="+", choices=_CASES, default=_CASES)
    options = parser.parse_args()
    with checked_out(options.against) as root:
        print(HEADER, flush=True)
        for case in options.cases:
            run(case, root, options.rounds)


if __name__ == "__main__":
    main()
