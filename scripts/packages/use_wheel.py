"""Usage: use_wheel.py MODEL PROMPT COUNT TRACE_FILE. A user's program, for Python 3.9 and later."""

import json
import platform
import sys
from importlib.util import find_spec

import tokscope


def main() -> None:
    model, prompt, count, trace_file = sys.argv[1:]
    llm = tokscope.LLM(model, exact=True)
    [answer] = llm.generate([prompt], tokscope.SamplingParams(temperature=0, max_tokens=int(count)))
    llm.trace(prompt).save(trace_file)
    found = {
        "text": answer.text,
        "tokens": answer.tokens,
        "package": tokscope.__file__,
        "has_torch": find_spec("torch") is not None,
        "python": f"Python {platform.python_version()} on {platform.machine()}",
    }
    print(json.dumps(found))


if __name__ == "__main__":
    main()
