"""Counts how many of JSONSchemaBench's schemas can be enforced, and why the others are refused.

python tools/schema_coverage.py FOLDER [COUNT]     FOLDER is `data` in a clone of guidance-ai/jsonschemabench
"""

import random
import re
import sys
import time
from collections import Counter
from pathlib import Path

from vergence import RequestError, read_schema

_CAUSE = re.compile(r"(?<=enforced: )[^.]{,40}|the limit|levels deep")

if __name__ == "__main__":
    files = sorted(Path(sys.argv[1]).rglob("*.json"))
    sample = random.Random(0).sample(files, int(sys.argv[2]) if sys.argv[2:] else 1000)
    causes, seconds = Counter[str](), []
    for file in sample:
        start = time.process_time()
        try:
            read_schema(file)
        except RequestError as error:
            causes[found[0] if (found := _CAUSE.search(str(error))) else str(error)] += 1
        seconds.append(time.process_time() - start)
    seconds.sort()
    print(f"{len(sample) - causes.total()} of {len(sample)} compile, in a sample of {len(files)}.")
    print(
        f"The check takes {1e3 * seconds[len(seconds) // 2]:.1f} ms at the median, and {1e3 * seconds[-1]:.0f} at most."
    )
    for cause, times in causes.most_common(20):
        print(f"{times:5}  {cause}")
