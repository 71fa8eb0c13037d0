"""Sets every method beside plain decoding, and every reward beside plain training."""

import argparse
import os
import tempfile
from pathlib import Path

from scripts.common import SMOLLM, build, machine, publish
from scripts.reasoning import learning, methods, runs


def study(plots: Path | None) -> tuple[str, bool]:
    """The report, and whether the targets for GRPO and for the cost of samples are met."""
    runs.prepare()
    seeds, has_learnt = learning.seeds()
    cost, is_cheap = methods.cost()
    accuracy, verdicts = methods.accuracy(plots)
    verification = methods.verification()
    variants, unhelpful = learning.variants()
    sizes = " and ".join(f"`--size {size}` for {kind}" for kind, size in runs.SIZES.items())
    text = f"""# What more compute buys

`python -m scripts.reasoning.study`, with {SMOLLM} on {machine(build())}.

The tasks are those of `tokscope tasks KIND --seed {runs.TEST_SEED}`, with {sizes}:
200 of arithmetic and of extraction, and 100 of the others. Intervals are 95%, with no correction
for the number of comparisons. This is one small model on made-up tasks,
and a larger one may gain from other methods.

Against plain decoding:

{verdicts}
In training, these did not clearly beat the run that they are set against:
{"; ".join(unhelpful) or "none"}.

## At test time

`bench --tasks FILE -n {methods.MOST_TOKENS} --method METHOD`, in {runs.QUANT}.
*Against plain* is paired task by task, in points, and the verdict is McNemar's exact test at 5%.
Tokens generated, prompt tokens read and seconds are for one task, from one run.

{accuracy}
Recursive calls hand sums to a calculator, and their prompt has a worked example of a product, of a
story and of a look-up. So they measure how well the model copies a question into a step. The two
scorers learnt from the model's own answers to {runs.SCORER_TASKS} other tasks of arithmetic,
labelled by rules.

![Accuracy against tokens](reasoning/accuracy-tokens.svg)

![Accuracy against time](reasoning/accuracy-time.svg)

## Foretelling a wrong answer

`eval --tasks FILE --verify score`, on greedy answers. Each figure is an AUROC: the chance that a
right answer ranks above a wrong one, where 0.5 is a coin's. Only arithmetic has a step scorer.

{verification}
## The cost of eight samples

`--best-of-n 8` against plain `run`, for {methods.COST_TOKENS} tokens with the prompt and without
loading. Each figure is the median of {methods.TURNS} turns, and the ratio has its range.

{cost}
## By training

`train --data train.jsonl {learning.GRPO}`, in BF16, on arithmetic from the other split.
Accuracy is that of `eval --tasks` with its defaults, so the untrained model has 256 tokens to
answer in, and any wording counts. Seconds are for the whole command.

{seeds}
The model learns to write the sum and its result and then stop, where it used to go on into wrong
steps. So GRPO brings out what it could do, more than it teaches arithmetic.

Below, a difference is in points, with Student's interval over the three seeds. Seconds are the
median time in training steps.

{variants}
At the start few rollouts are right, so in most groups a second reward alone decides the advantages,
and scaling makes those as large as any. Under the rule and the scorer, the model kept its long
preamble, which has no wrong sum within the rollout's tokens. These weights were not tuned. The
curriculum's first steps have a loss of about 19, so the adapter spends the run making up for the
missing layers.
"""
    return text, has_learnt and is_cheap


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, help="a Markdown file to write")
    parser.add_argument("--work", type=Path, help="a folder that keeps the runs, for resuming")
    arguments = parser.parse_args()
    output = arguments.output and arguments.output.resolve()
    # Found once, and before a relative $TOKSCOPE loses its meaning.
    os.environ["TOKSCOPE"] = str(build())
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.work or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        os.chdir(folder)
        text, passed = study(output and output.parent / "reasoning")
    publish(output, text)
    return 0 if passed else 1


if __name__ == "__main__":
    raise SystemExit(main())
