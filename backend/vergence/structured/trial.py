"""Tries a grammar in a child process first, since a compilation in this one cannot be stopped.

llguidance's own limits miss one case: its time grows with the square of a regex's length, and in Lark a few lines
can double a regex again and again. The masks of such a regex are slow too, and would hold up every other reply.
"""

import functools
import subprocess
import sys

from .. import limits
from ..errors import EngineError

SHORT_REGEX = 2000  # characters, up to which no trial is needed

_PROGRAM = f"""
import resource, sys
resource.setrlimit(resource.RLIMIT_CPU, ({limits.GRAMMAR_SECONDS}, {limits.GRAMMAR_SECONDS}))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
sys.path[:] = sys.argv[1:]
from llguidance import LLMatcher, LLTokenizer
sys.stdout.buffer.write(LLMatcher(LLTokenizer("byte"), sys.stdin.read(), log_level=0).get_error().encode())
"""


@functools.lru_cache(16)
def fault_in_trial(serialised: str) -> str:
    """Why it cannot be enforced, or ""."""
    if sys.platform == "win32":
        return "it needs a limit on CPU time, which Windows lacks; use WSL 2"
    command = [sys.executable, "-I", "-S", "-c", _PROGRAM, *sys.path]
    child = subprocess.run(command, input=serialised.encode(), capture_output=True, check=False)
    if child.returncode > 0:
        raise EngineError(f"The trial of a grammar failed: {child.stderr.decode(errors='replace').strip()[-200:]}")
    if child.returncode:  # a signal
        return f"it is too complex to compile within {limits.GRAMMAR_SECONDS} seconds"
    return child.stdout.decode()
